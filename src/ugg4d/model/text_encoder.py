"""Prompt encoding with umT5."""

import html
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ugg4d.model.hub import fetch_files, fetch_shards
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.errors import UserError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


class TextEncoder:
    """Loaded at the first prompt, and always on the CPU: its 11 GB would displace blocks from a small GPU."""

    def __init__(self, source: str, length: int, width: int) -> None:
        self._source, self._length, self._width = source, length, width
        self._cache: dict[str, Tensor] = {}

    @torch.no_grad()
    def __call__(self, prompt: str) -> Float[Tensor, "1 L width"]:
        """Return one row per token, including the end-of-text token."""
        if prompt not in self._cache:
            import ftfy

            tokenizer, encoder = self._tokenizer_and_encoder
            cleaned = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
            ids = tokenizer(cleaned, max_length=self._length, truncation=True, return_tensors="pt").input_ids
            # A clip's windows alternate between one prompt and the empty prompt, so cache the last few.
            self._cache = dict(list(self._cache.items())[-3:])
            self._cache[prompt] = encoder(ids).last_hidden_state.float()
        return self._cache[prompt]

    @cached_property
    def _tokenizer_and_encoder(self) -> tuple[Any, Any]:
        source = self._source
        encoder_directory = fetch_shards(source, "text_encoder", "model.safetensors")[0].parent
        tokenizer_directory = Path(source, "tokenizer")
        if not Path(source).is_dir():
            tokenizer_directory = fetch_files([(source, f"tokenizer/{name}") for name in _TOKENIZER_FILES])[0].parent
        from transformers import AutoTokenizer, UMT5EncoderModel

        try:
            tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory)
            # Wan's config sets tie_word_embeddings=False, with which transformers 5.1 does not load the embedding.
            encoder, loading = UMT5EncoderModel.from_pretrained(
                encoder_directory, dtype="auto", tie_word_embeddings=True, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"{source} has no usable umT5 `text_encoder` and `tokenizer` directories") from error
        if missing := loading["missing_keys"]:  # transformers would initialise them randomly
            raise UserError(f"the text encoder in {source} lacks the tensor {min(missing)}")
        if encoder.config.d_model != self._width:
            raise UserError(
                f"the text encoder in {source} has d_model {encoder.config.d_model}, "
                f"but the model needs {self._width}: pass a matching --text-encoder"
            )
        return tokenizer, encoder
