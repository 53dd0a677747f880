"""Procedural images with the frozen model's depth and features, generated on first access and cached on disk."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.stills.still import decode_jpeg, render_random_still
from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.geometry.depth_encoding import encode_log_depth
from ugg4d.geometry.projection import compute_median_depth, resize_depth
from ugg4d.io.atomic import replace_atomically
from ugg4d.model.detail import STRIDE, DetailInput, compute_image_features
from ugg4d.model.detail_weights import quantise_tensor
from ugg4d.model.image_encoder import as_rgb
from ugg4d.model.model import Model
from ugg4d.options import SamplingOptions
from ugg4d.runtime.array_types import Bool, Float
from ugg4d.sampling.sharpening import sample_single_image
from ugg4d.training.detail.augmentation import augment_input
from ugg4d.training.detail.config import DetailTrainConfig

_CACHE_VERSION = 1
"""Increment when the scenes or the cached tensors change."""


class DetailTarget(NamedTuple):
    code: Float[Tensor, "B 1 H W"]
    """Encoded log depth, at the scale of the frozen model's depth."""
    sky: Bool[Tensor, "B 1 H W"]
    focal: float | Float[Tensor, " B"]
    up: Float[Tensor, "*B 3"]


type DetailExample = tuple[DetailInput, DetailTarget]


class DetailDataset:
    def __init__(self, model: Model, config: DetailTrainConfig, cache: Path) -> None:
        decoder = config.decoder
        self._model, self._config, self._decoder = model, config, decoder
        self._scene_weights = [group.places for group in config.stills for _ in range(group.count)]
        inputs = f"{_CACHE_VERSION} {model.fingerprint} {decoder.pixels} {decoder.dino_layers}"
        self._directory = cache / "stills" / hashlib.sha256(inputs.encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._scene_weights)

    def __getitem__(self, index: int) -> DetailExample:
        device, stored = self._model.device, load_file(self.ensure_example(index))
        rgb = as_rgb(decode_jpeg(stored.pop("jpeg").numpy()), device)
        tensors = {name: tensor.to(device) for name, tensor in stored.items()}
        coarse, code = (tensors[name].float()[None, None] for name in ("coarse", "code"))
        model_focal, focal = tensors["focals"].tolist()
        features = tensors["features"] * tensors["feature_steps"]
        target = DetailTarget(code, tensors["sky"][None, None], focal, tensors["up"])
        return DetailInput(rgb, features, coarse, model_focal), target

    def load_steps(self, steps: Sequence[int]) -> Iterator[list[DetailExample]]:
        """Yield each step's augmented examples, of one image each because their shapes differ."""
        config = self._config
        for step in steps:
            rng = np.random.default_rng([config.seed, step])
            available = min(len(self), config.first_stills + step * config.new_stills)
            # Oversample later images, which have been available for fewer steps.
            examples = [self[index] for index in (available * rng.random(config.batch) ** 0.5).astype(int).tolist()]
            yield [(augment_input(inputs, rng), target) for inputs, target in examples]

    def ensure_example(self, index: int) -> Path:
        """Return the path of example `index`, generating the file if it does not exist."""
        weights, seed = self._scene_weights[index], self._config.seed * 10**7 + index
        scene_type = Rng(seed).choices(list(weights), list(weights.values()))[0]
        path = self._directory / scene_type / f"{seed}.safetensors"
        if not path.exists():
            with replace_atomically(path) as temporary_path:
                tensors = self._generate_example(scene_type, seed)
                save_file({name: x.cpu().contiguous() for name, x in tensors.items()}, temporary_path)
        return path

    def _generate_example(self, scene_type: str, seed: int) -> dict[str, Tensor]:
        model = self._model
        assert model.dino is not None
        still = render_random_still(scene_type, seed, self._decoder.pixels, STRIDE, model.device)
        image = decode_jpeg(still.jpeg)
        depth, focal = sample_single_image(model, image, SamplingOptions())
        coarse = depth / compute_median_depth(depth)
        truth = still.depth * compute_depth_ratio(resize_depth(still.depth, coarse.shape[::-1]), coarse)
        features, steps = quantise_tensor(compute_image_features(model.dino, self._decoder, image), (1,))
        return {
            "jpeg": torch.from_numpy(still.jpeg),
            "features": features,
            "feature_steps": steps,
            "coarse": encode_log_depth(torch.from_numpy(coarse)).half(),
            "code": encode_log_depth(torch.from_numpy(truth)).half(),
            "sky": torch.from_numpy(truth == 0),
            "focals": torch.tensor(np.array([focal, still.focal], np.float32)),
            "up": torch.from_numpy(still.up),
        }
