"""Training clips before encoding, from the procedural renderer or from datasets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ugg4d.data.clip import Clip
from ugg4d.data.layout import PATTERNS
from ugg4d.data.mixture import Excerpt, Mixture
from ugg4d.data.procedural import Shot, random_shot, render_shots
from ugg4d.data.procedural.casual_shots import sample_casual_shot
from ugg4d.data.procedural.simple_shots import sample_simple_shot
from ugg4d.data.procedural.stills.textures import load_detail_atlas
from ugg4d.data.triangulation import triangulate_median_depth
from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.matching.flow_estimators import DisEstimator
from ugg4d.matching.pair_flows import PairFlows
from ugg4d.model.config import ModelConfig
from ugg4d.model.guide_features import GuideFlow, compute_guide_flow
from ugg4d.runtime.array_types import Bool, Float, Intrinsics, Poses, Size
from ugg4d.training.config import TrainConfig
from ugg4d.training.flow_augmentation import simulate_estimated_flow
from ugg4d.training.rng import BatchRng

_PORTRAIT_FRACTION = 0.12
_MIRROR = np.diag([-1.0, 1, 1, 1])


@dataclass(frozen=True)
class BatchRequest:
    """The clips of one micro-batch."""

    clip_indices: range
    frame_count: int
    first_clip_index: int
    """The index of the step's first clip, which selects portrait or landscape for the whole step."""


@dataclass(frozen=True)
class ClipMetadata:
    aspect: float
    cameras: tuple[Poses, Intrinsics] | None
    has_depth: bool = True
    patterns: tuple[str, ...] = PATTERNS
    caption: str | None = None
    scene_depth: float | None = None


@dataclass(frozen=True)
class ClipBatch:
    rgb: Float[Tensor, "B T 3 H W"]
    """In [-1, 1]."""
    depth: Float[Tensor, "B T H W"]
    """0 means infinity."""
    depth_valid: Bool[Tensor, "B T H W"]
    """False where `depth` is inpainted and excluded from the loss."""
    flow: GuideFlow | None
    metadata: list[ClipMetadata]
    corruption_messages: tuple[str, ...] = ()
    """One message per skipped clip."""


def mirror_and_reverse(clips: ClipBatch) -> ClipBatch:
    """Return `clips`, which all have cameras, flipped horizontally and in reverse order of frames."""
    metadata = []
    for clip in clips.metadata:
        assert clip.cameras is not None
        c2w, intrinsics = (matrices[::-1].copy() for matrices in clip.cameras)
        intrinsics[:, 0, 2] = clips.rgb.shape[-1] - intrinsics[:, 0, 2]
        metadata.append(replace(clip, cameras=(_MIRROR @ c2w @ _MIRROR, intrinsics)))
    flow = None
    if clips.flow is not None:
        flow = clips.flow.flip(1, 2, -1)  # forward and backward flow swap
        flow[:, :, :, 0] *= -1
    rgb, depth, depth_valid = (maps.flip(1, -1) for maps in (clips.rgb, clips.depth, clips.depth_valid))
    return ClipBatch(rgb, depth, depth_valid, flow, metadata)


class ClipSource(Protocol):
    def prepare_clips(self, request: BatchRequest) -> Any:
        """Do the CPU work, which can run in a DataLoader worker."""

    def build_batch(self, prepared: Any, rng: BatchRng) -> ClipBatch:
        """Build the batch from `prepared` on `rng.device`."""


class ProceduralClipSource:
    """Procedural scenes, rendered as one batch on the device."""

    def __init__(self, config: TrainConfig, model: ModelConfig) -> None:
        self._config, self._model = config, model
        samplers: dict[str, Callable[..., Shot]] = {
            "simple": sample_simple_shot,
            "varied": random_shot,
            "everyday": partial(sample_casual_shot, wide_baseline_fraction=config.wide_baseline_fraction),
        }
        self._sample_shot = samplers[config.scenery]

    def prepare_clips(self, request: BatchRequest) -> tuple[list[Shot], Size]:
        size = self._model.codec.size
        if self._model.codec.uses_whole_frame:
            sample = np.random.default_rng([self._config.seed, request.first_clip_index, 2]).random()
            size = _orient_size(size, sample < _PORTRAIT_FRACTION)
        return [self._generate_shot(clip_index, request.frame_count, size) for clip_index in request.clip_indices], size

    def build_batch(self, prepared: tuple[list[Shot], Size], rng: BatchRng) -> ClipBatch:
        shots, size = prepared
        atlas = load_detail_atlas(rng.device) if self._config.scenery == "everyday" else None
        compiled = self._config.runtime.should_compile(rng.device)
        rendered = render_shots(shots, size, rng.device, compiled=compiled, atlas=atlas)
        flow = simulate_estimated_flow(rendered, rng) if self._model.transformer.guide_features else None
        patterns = self._config.data[0].patterns or PATTERNS
        metadata = [
            ClipMetadata(shot.aspect, (c2w, intrinsics), patterns=patterns)
            for shot, c2w, intrinsics in zip(shots, rendered.c2w, rendered.intrinsics, strict=True)
        ]
        depth_valid = torch.ones_like(rendered.depth, dtype=torch.bool)
        return ClipBatch(2 * rendered.rgb - 1, rendered.depth, depth_valid, flow, metadata)

    def _generate_shot(self, clip_index: int, frame_count: int, size: Size) -> Shot:
        seed = int(np.random.default_rng([self._config.seed, clip_index]).integers(2**62))
        aspect = None if self._model.codec.uses_whole_frame else size[0] / size[1]
        return self._sample_shot(seed, frame_count, aspect=aspect, portrait=size[1] > size[0])


@dataclass(frozen=True)
class _LoadedClip:
    rgb: np.ndarray
    depth: np.ndarray
    depth_valid: np.ndarray
    flow: np.ndarray | None
    metadata: ClipMetadata
    corruption_messages: tuple[str, ...]


class DatasetClipSource:
    """Frame windows sampled from a dataset mixture, with optical flow estimated as at inference."""

    def __init__(self, config: TrainConfig, model: ModelConfig, mixture: Mixture) -> None:
        self._config, self._model, self._mixture = config, model, mixture

    def prepare_clips(self, request: BatchRequest) -> list[_LoadedClip]:
        size, crop = self._model.codec.size, not self._model.codec.uses_whole_frame
        if not crop:
            size = _orient_size(size, self._mixture.draw(request.first_clip_index, 1, size, crop).aspect < 1)
        loaded = []
        for clip_index in request.clip_indices:
            spacing = self._config.spacing ** np.random.default_rng([self._config.seed, clip_index, 3]).random()
            loaded.append(self._load_clip(self._mixture.draw(clip_index, request.frame_count, size, crop, spacing)))
        return loaded

    def build_batch(self, prepared: list[_LoadedClip], rng: BatchRng) -> ClipBatch:
        def stack_field(field: str) -> Tensor:
            return torch.stack([torch.from_numpy(getattr(x, field)).to(rng.device) for x in prepared])

        rgb = stack_field("rgb").movedim(-1, 2) / 127.5 - 1
        flow = None if prepared[0].flow is None else stack_field("flow")
        metadata = [loaded.metadata for loaded in prepared]
        messages = tuple(message for loaded in prepared for message in loaded.corruption_messages)
        return ClipBatch(rgb, stack_field("depth"), stack_field("depth_valid"), flow, metadata, messages)

    def _load_clip(self, window: Excerpt) -> _LoadedClip:
        clip = window.clip
        rgb = np.array(clip.frames)
        depth = np.zeros(rgb.shape[:3], np.float32) if clip.depth is None else np.array(clip.depth)
        metadata, depth_valid = self._build_metadata(window, depth), np.ones(depth.shape, bool)
        # In a procedural scene (dataset None), depth 0 is sky and never a hole.
        if self._config.objective.unknown_depth == "ignored" and self._mixture.datasets[window.source]:
            depth, depth_valid = np.stack([fill_depth_holes(frame) for frame in depth]), depth > 0
        flow = _measure_flow(clip) if self._model.transformer.guide_features else None
        return _LoadedClip(rgb, depth, depth_valid, flow, metadata, window.skipped)

    def _build_metadata(self, window: Excerpt, depth: np.ndarray) -> ClipMetadata:
        clip, scene_depth = window.clip, None
        has_depth = bool(depth[0].any())
        cameras = None if clip.c2w is None or clip.intrinsics is None else (clip.c2w, clip.intrinsics)
        if cameras and not has_depth and self._model.codec.needs_scene_depth:
            # Without scene_depth, the cameras would be encoded at the wrong scale.
            scene_depth = triangulate_median_depth(clip)
            cameras = cameras if scene_depth else None
        return ClipMetadata(window.aspect, cameras, has_depth, window.patterns, clip.caption, scene_depth)


def _measure_flow(clip: Clip) -> np.ndarray:
    estimator, size = DisEstimator(), clip.image_size
    estimator.area = min(estimator.area, 4 * size[0] * size[1])
    flows = PairFlows.from_estimator(dict(enumerate(np.asarray(clip.frames))), size, estimator)
    return compute_guide_flow(flows, len(clip), size)


def _orient_size(size: Size, portrait: bool) -> Size:
    short, long = sorted(size)
    return (short, long) if portrait else (long, short)
