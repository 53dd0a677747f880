"""Encode clips into a training batch: latents, conditioning patterns, noise and guide features."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ugg4d.geometry.poses import invert_poses, make_identity_poses, scale_translation
from ugg4d.model.codec import Codec
from ugg4d.model.config import STREAMS, ModelConfig
from ugg4d.model.dino import Dino
from ugg4d.model.guide_features import DINO_LAYERS, compute_guide_features
from ugg4d.model.latents import Guide, Latent
from ugg4d.runtime.array_types import Bool, Float, Size
from ugg4d.training.cache import EncodingCache
from ugg4d.training.clip_sources import ClipBatch, ClipMetadata
from ugg4d.training.config import Objective
from ugg4d.training.objective import Batch, compute_noise_levels, sample_timesteps
from ugg4d.training.patterns import Pattern, sample_pattern
from ugg4d.training.rng import BatchRng

_FLOW_PROBABILITY = 0.85
"""The probability that a fully observed clip keeps its flow. The rest train the model to work without flow."""
_MAX_FEATURE_SIGMA = 0.35
"""Noise on the DINOv2 features, to cover the domain gap between procedural scenes and real video."""
_ROWS_FOR_MEDIAN = 56


class BatchEncoder:
    def __init__(
        self, model: ModelConfig, objective: Objective, codec: Codec, dino: Dino | None, cache: EncodingCache
    ) -> None:
        self.codec = codec
        self._model, self._objective, self._dino, self._cache = model, objective, dino, cache

    @torch.no_grad()
    def __call__(self, clips: ClipBatch, rng: BatchRng, pattern: Pattern | None = None) -> Batch:
        """If `pattern` is None, sample one for each clip."""
        is_single = clips.rgb.shape[1] == 1
        clips = _repeat_frame(clips) if is_single else clips
        slots = self.codec.get_slots(clips.rgb.shape[1])
        available = [{"rgb": True, "ray": clip.cameras is not None, "depth": clip.has_depth} for clip in clips.metadata]
        observed, times = [], []
        for clip_rng, streams, clip in zip(rng.clip_rngs, available, clips.metadata, strict=True):
            selected = pattern or sample_pattern(clip_rng, self._objective.patterns, streams, clip.patterns, is_single)
            observed.append(selected.sample_observed_masks(clip_rng, len(slots)))
            times.append(sample_timesteps(clip_rng, observed[-1], self._objective))
        present = {name: flags.bool() for name, flags in self._stack_by_stream(available).items()}

        size = (clips.rgb.shape[4], clips.rgb.shape[3])
        units = self._compute_length_units(clips, size)
        c2w, intrinsics = self._normalise_cameras(clips, units)
        depth = clips.depth / self.codec.to_device(units)[:, None, None, None]
        clean = {
            "rgb": self._encode_pixels(self.codec.encode_rgb, clips.rgb),
            "ray": self.codec.encode_cameras(c2w, intrinsics, size),
            "depth": self._encode_pixels(self.codec.encode_depth, depth, [clip.has_depth for clip in clips.metadata]),
        }
        return Batch(
            clean={name: x * present[name].view(-1, 1, 1, 1, 1) for name, x in clean.items()},
            noise={name: rng.sample_normal(*x.shape[1:]) for name, x in clean.items()},
            levels=compute_noise_levels(self._stack_by_stream(times), present, self._objective.shift),
            present=present,
            guide=self._build_guide(clips, self._stack_by_stream(observed)["rgb"].bool(), rng),
            captions=tuple(self._cache.get_caption_embedding(metadata.caption) for metadata in clips.metadata),
            depth_weight=_compute_valid_fraction(clips.depth_valid, slots, clean["depth"]),
            optical_axes=c2w[..., :3, 2],
        )

    def _stack_by_stream(self, by_clip: Sequence[dict]) -> dict[str, Tensor]:
        return {name: self.codec.to_device(np.array([clip[name] for clip in by_clip])) for name in STREAMS}

    def _compute_length_units(self, clips: ClipBatch, size: Size) -> np.ndarray:
        # A subsample suffices for the median, and the whole batch needs only one device-to-host copy.
        stride = max(1, min(size) // _ROWS_FOR_MEDIAN)
        coarse = (clips.depth * clips.depth_valid)[..., stride // 2 :: stride, stride // 2 :: stride].cpu()
        units = []
        for depth, metadata in zip(coarse, clips.metadata, strict=True):
            cameras = None
            if metadata.cameras is not None:
                cameras = torch.tensor(_to_first_camera_frame(metadata.cameras[0])), torch.tensor(metadata.cameras[1])
            valid_depth = depth if metadata.has_depth else None
            units.append(self.codec.compute_length_unit(valid_depth, cameras, size, metadata.scene_depth))
        return np.array(units)

    def _normalise_cameras(self, clips: ClipBatch, units: np.ndarray) -> tuple[Tensor, Tensor]:
        """Express poses relative to each clip's first camera, in `units`. Missing cameras become identity matrices."""
        frame_count = clips.rgb.shape[1]
        placeholder = make_identity_poses(frame_count), np.tile(np.eye(3), (frame_count, 1, 1))
        c2w, intrinsics = zip(*(metadata.cameras or placeholder for metadata in clips.metadata), strict=True)
        relative = map(_to_first_camera_frame, c2w)
        scaled = [scale_translation(poses, 1 / unit) for poses, unit in zip(relative, units, strict=True)]
        return self.codec.to_device(np.stack(scaled)), self.codec.to_device(np.stack(intrinsics))

    def _encode_pixels(
        self, encode: Callable[[Tensor], Latent], pixels: Tensor, selected: Sequence[bool] | None = None
    ) -> Latent:
        """With a VAE, encode the `selected` clips one at a time and leave the other latents at 0."""
        if self._model.codec.vae is None:
            return encode(pixels)
        shape = self.codec.get_latent_shapes(pixels.shape[1], (pixels.shape[-1], pixels.shape[-2]))["rgb"]
        latents = pixels.new_zeros(len(pixels), *shape)
        for row in range(len(pixels)):
            if selected is None or selected[row]:
                latents[row] = self._cache.get_latent(encode, pixels[row : row + 1])[0]
        return latents

    def _build_guide(self, clips: ClipBatch, observed: Bool[Tensor, "B T"], rng: BatchRng) -> Guide | None:
        if not self._model.transformer.guide_features:
            return None
        flow_sample, noise_scale = rng.sample_uniform(2).unbind(1)
        with_flow = observed.all(1) & (flow_sample < _FLOW_PROBABILITY)
        flow = None if clips.flow is None else clips.flow * with_flow.view(-1, 1, 1, 1, 1, 1)
        features = compute_guide_features(clips.rgb, observed, flow, self._dino)
        if self._dino is not None:
            dino_features = features[..., : len(DINO_LAYERS) * self._dino.width]
            sigma = _MAX_FEATURE_SIGMA * noise_scale[:, None] * observed
            dino_features.addcmul_(rng.sample_normal(*dino_features.shape[1:]), sigma[..., None, None])
        extents = [(min(metadata.aspect, 1), min(1 / metadata.aspect, 1)) for metadata in clips.metadata]
        return Guide(features, self.codec.to_device(np.array(extents)))


def _to_first_camera_frame(c2w: np.ndarray) -> np.ndarray:
    return invert_poses(c2w[0]) @ c2w


def _repeat_frame(clips: ClipBatch) -> ClipBatch:
    """Pad single-frame clips as inference does: repeat the frame and drop the flow."""

    def repeat_cameras(metadata: ClipMetadata) -> ClipMetadata:
        cameras = metadata.cameras
        return replace(metadata, cameras=cameras and (cameras[0][[0, 0]], cameras[1][[0, 0]]))

    rgb, depth, valid = (torch.cat([maps, maps], 1) for maps in (clips.rgb, clips.depth, clips.depth_valid))
    return ClipBatch(rgb, depth, valid, None, [repeat_cameras(metadata) for metadata in clips.metadata])


def _compute_valid_fraction(
    valid: Bool[Tensor, "B T H W"], slots: list[range], latent: Latent
) -> Float[Tensor, "B 1 S h w"]:
    fractions = F.avg_pool2d(valid.float(), valid.shape[-1] // latent.shape[-1])
    return torch.stack([fractions[:, slot.start : slot.stop].mean(1) for slot in slots], 1)[:, None]
