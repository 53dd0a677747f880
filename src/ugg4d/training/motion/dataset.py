"""Procedural clips with measured flow and the frozen model's depth and features, generated on first access."""

import hashlib
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from ugg4d.data.procedural import render_shots
from ugg4d.data.procedural.casual_shots import sample_casual_shot
from ugg4d.data.procedural.dynamic import DynamicClip, render_dynamic_clip
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.stills.textures import load_detail_atlas
from ugg4d.geometry.projection import fill_depth_holes, resize_depth, resize_intrinsics
from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.io.atomic import replace_atomically
from ugg4d.matching.optical_flow import compute_dis_flow, refine_flow
from ugg4d.model.model import Model
from ugg4d.model.motion import STRIDE
from ugg4d.observation import Observation
from ugg4d.options import SamplingOptions
from ugg4d.runtime.array_types import Flow, Grey
from ugg4d.runtime.errors import UserError
from ugg4d.sampling.sharpening import MOVING_FRAME_PIXELS
from ugg4d.sampling.window import Window
from ugg4d.training.motion.config import MotionTrainConfig

_CACHE_VERSION = 1
"""Increment when the scenes or the cached arrays change."""
_CASUAL_PERIOD = 4
"""One clip in this many is cluttered and mostly static, with the large parallax that resembles motion."""

type MotionExample = dict[str, np.ndarray]
"""`colour`, `motion`, `true_depth`, `coarse_depth` and `sharp_depth` [T,h,w,...] at map size, `flows` [T-1,2,h,w,2],
`features` [T,rows,columns,D], `c2w` and `intrinsics`."""


class MotionDataset:
    def __init__(self, model: Model, config: MotionTrainConfig, cache: Path) -> None:
        if model.detail is None:
            raise UserError(f"training the motion network needs a model with a detail decoder, not {config.model}")
        self._model, self._decoder, self._config = model, model.detail, config
        inputs = f"{_CACHE_VERSION} {model.fingerprint} {config.frames} {config.pixels}"
        self._directory = cache / "clips" / hashlib.sha256(inputs.encode()).hexdigest()[:16]

    def __getitem__(self, index: int) -> MotionExample:
        stored = load_file(self.ensure_example(index))
        return {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in stored.items()}

    def ensure_example(self, index: int) -> Path:
        """Return the path of example `index`, generating the file if it does not exist."""
        is_casual = index % _CASUAL_PERIOD == _CASUAL_PERIOD - 1
        seed = self._config.seed * 10**7 + (index // _CASUAL_PERIOD if is_casual else index - index // _CASUAL_PERIOD)
        is_close_up = not is_casual and Rng(f"close-up {seed}").bernoulli(self._config.close_up_fraction)
        if not (path := self._directory / f"{'casual-' * is_casual}{'near-' * is_close_up}{seed}.safetensors").exists():
            with replace_atomically(path) as temporary_path:
                render = _render_casual_clip if is_casual else partial(render_dynamic_clip, is_close_up=is_close_up)
                arrays = self._generate_example(render(seed, self._config.frames, self._config.pixels), seed)
                save_file({name: np.ascontiguousarray(x) for name, x in arrays.items()}, temporary_path)
        return path

    def _generate_example(self, clip: DynamicClip, seed: int) -> MotionExample:
        decoder, (height, width) = self._decoder, clip.depth.shape[1:]
        size = width // 2, height // 2
        sample = next(
            Window(self._model, Observation(clip.rgb), SamplingOptions(), observed_only=True).draw_samples([0])
        )
        coarse, focals = list(map(fill_depth_holes, sample.depth)), sample.intrinsics[:, 0, 0] / max(width, height)
        features = np.stack([decoder.compute_features(image, MOVING_FRAME_PIXELS) for image in clip.rgb])
        frames = zip(clip.rgb, coarse, focals, features, strict=True)
        sharp = [decoder(image, depth, focal, MOVING_FRAME_PIXELS, grid).depth for image, depth, focal, grid in frames]
        colour = np.stack([resize_image(image, size) for image in clip.rgb])
        pairs = pairwise(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in colour)
        depths: dict[str, Any] = {"true_depth": clip.depth.clip(0, 1e4), "coarse_depth": coarse, "sharp_depth": sharp}
        return {name: np.array([resize_depth(x, size) for x in maps], np.float16) for name, maps in depths.items()} | {
            "colour": colour,
            "motion": np.stack([resize_image(mask * np.uint8(255), size) for mask in clip.motion]),
            "flows": np.array([[_measure_flow(a, b, seed), _measure_flow(b, a, seed)] for a, b in pairs], np.float16),
            "features": features[..., -decoder.dino.width :].astype(np.float16),
            "c2w": clip.c2w,
            "intrinsics": np.stack([resize_intrinsics(matrix, (width, height), size) for matrix in clip.intrinsics]),
        }


def _render_casual_clip(seed: int, frame_count: int, pixel_count: int) -> DynamicClip:
    """Render consecutive frames of a longer shot, so that their steps are as long as those between keyframes."""
    shot = sample_casual_shot(seed, 2 * frame_count, aspect=4 / 3)
    shot, size = replace(shot, c2w=shot.c2w[:frame_count]), compute_size_for_area((4, 3), pixel_count, STRIDE)
    clip = render_shots([shot], size, atlas=load_detail_atlas(torch.device("cpu"))).clip(0)
    return DynamicClip(clip.rgb, clip.depth, clip.c2w, clip.intrinsics, clip.motion)


def _measure_flow(first: Grey, second: Grey, seed: int) -> Flow:
    """Vary the method as reconstruction does: quick flow between consecutive frames, refined flow otherwise."""
    flow = compute_dis_flow(first, second, "quick" if seed % 3 == 0 else "fine")
    return refine_flow(first, second, cv2.blur(flow, (7, 7)), "quick") if seed % 3 == 1 else flow
