"""A disk cache of latents and caption embeddings, keyed by a hash of the input and the encoder, so never stale."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ugg4d.io.atomic import replace_atomically
from ugg4d.model.config import ModelConfig
from ugg4d.model.hub import fetch_file, fetch_files, fetch_shards
from ugg4d.model.model_directory import compute_fingerprint
from ugg4d.model.torch_loading import load_text_encoder
from ugg4d.model.wan_codec import list_vae_files
from ugg4d.runtime.array_types import Float

_FORMAT_VERSION = 1


class EncodingCache:
    """Entries are written atomically, so any number of processes can use the same `directory`.

    Each of the `writer_count` processes adds latents until it has filled its equal part of `max_latent_bytes`.
    """

    def __init__(
        self, directory: Path, model: ModelConfig, precision: str, max_latent_bytes: float, writer_count: int = 1
    ) -> None:
        self._directory, self._model, self._precision = directory, model, precision
        self._caches_latents = max_latent_bytes > 0
        used_bytes = sum(file.stat().st_size for file in directory.glob("latents/??/*.safetensors"))
        self._free_bytes = (max_latent_bytes - used_bytes) / writer_count
        self._text_encoder = load_text_encoder(model)

    def get_latent(self, encode: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        if not self._caches_latents:
            return encode(pixels)
        description = f"{self._vae_fingerprint} {encode.__name__} {pixels.shape}"
        path = self._get_entry_path("latents", description, pixels.cpu().numpy().tobytes())
        if (latent := _read_tensor(path)) is not None:
            return latent.to(pixels.device)
        latent = encode(pixels)
        if self._free_bytes >= latent.nbytes:
            self._free_bytes -= latent.nbytes
            _write_tensor(path, latent)
        return latent

    def get_caption_embedding(self, text: str | None) -> Float[Tensor, "L text_width"] | None:
        """Return None if `text` is empty or the model has no text encoder."""
        if not text or self._text_encoder is None:
            return None
        path = self._get_entry_path("captions", self._text_encoder_fingerprint, text.encode(errors="replace"))
        if (embedding := _read_tensor(path)) is None:
            embedding = self._text_encoder(text)[0]
            _write_tensor(path, embedding)
        return embedding

    @cached_property
    def _vae_fingerprint(self) -> str:
        files = fetch_files(list_vae_files(str(self._model.codec.vae)))
        return " ".join([*map(compute_fingerprint, files), self._precision])

    @cached_property
    def _text_encoder_fingerprint(self) -> str:
        source = str(self._model.codec.text_encoder)
        shards = fetch_shards(source, "text_encoder", "model.safetensors")
        files = [*shards, fetch_file(source, "tokenizer/tokenizer.json")]
        return " ".join([*map(compute_fingerprint, files), str(self._model.transformer.text_length)])

    def _get_entry_path(self, subdirectory: str, encoder_fingerprint: str, content: bytes) -> Path:
        digest = hashlib.sha256(f"{_FORMAT_VERSION} {encoder_fingerprint}\n".encode())
        digest.update(content)
        key = digest.hexdigest()
        return self._directory / subdirectory / key[:2] / f"{key}.safetensors"


def _read_tensor(path: Path) -> Tensor | None:
    with suppress(FileNotFoundError, SafetensorError):
        return load_file(path)["value"]
    return None


def _write_tensor(path: Path, tensor: Tensor) -> None:
    with replace_atomically(path) as temporary_path:
        save_file({"value": tensor.cpu().contiguous()}, temporary_path)
