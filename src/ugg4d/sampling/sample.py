"""One sample of a window, with each stream decoded lazily."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ugg4d.geometry.alignment import align_poses
from ugg4d.geometry.viewport import Viewport
from ugg4d.model.codec import Codec
from ugg4d.model.latents import Latent, Latents
from ugg4d.observation import Observation
from ugg4d.options import SamplingOptions
from ugg4d.runtime.array_types import Float, Intrinsics, Poses, UInt8
from ugg4d.runtime.arrays import to_numpy
from ugg4d.runtime.errors import explain_out_of_memory
from ugg4d.runtime.threads import threaded_map


@dataclass(frozen=True)
class DecodingContext:
    """Everything needed to convert a window's latents to the caller's frames, pixels and units."""

    codec: Codec
    view: Viewport
    observation: Observation
    options: SamplingOptions
    positions: list[int]
    """The index in the padded clip of each of the observation's frames."""
    length_unit: float
    endpoints_only: bool = False
    """Whether to decode depth only for the first and last frames."""


@dataclass(frozen=True)
class Sample:
    """The model's output, decoded from the latents even where an input was observed.

    Coordinates and units are those of the given cameras. Without any, the first camera is at the origin.
    """

    index: int
    latents: Latents
    decoding: DecodingContext

    @cached_property
    @explain_out_of_memory()
    def rgb(self) -> UInt8[np.ndarray, "T h w 3"]:
        """The images within `decoding.view`, at the model's resolution."""
        rgb = self.decoding.codec.decode_rgb(self.latents["rgb"])[0, self.decoding.positions]
        return to_numpy(((rgb + 1) * 127.5).round()).transpose(0, 2, 3, 1).astype(np.uint8, order="C")

    @cached_property
    @explain_out_of_memory()
    def depth(self) -> Float[np.ndarray, "T h w"]:
        """Depth over the whole frame, with 0 outside `decoding.view`."""
        decoding = self.decoding
        if not decoding.endpoints_only:
            return self._decode_depth(self.latents["depth"], decoding.positions)
        # The first and last slots form a valid two-frame clip.
        endpoint_depth = self._decode_depth(self.latents["depth"][:, :, [0, -1]], [0, 1])
        depth = np.zeros((len(decoding.positions), *endpoint_depth.shape[1:]), np.float32)
        depth[0], depth[-1] = endpoint_depth
        return depth

    def _decode_depth(self, latent: Latent, frames: list[int]) -> Float[np.ndarray, "T h w"]:
        decoding = self.decoding
        depth = decoding.codec.decode_depth(latent, decoding.options.far_percentile)[0, frames]
        depth = depth * float(decoding.length_unit)
        return np.stack([decoding.view.pad_to_frame(frame) for frame in to_numpy(depth)])

    @property
    def c2w(self) -> Poses:
        return self._cameras[0]

    @property
    def intrinsics(self) -> Intrinsics:
        """[T,3,3] in the frames' pixels."""
        return self._cameras[1]

    @cached_property
    def _cameras(self) -> tuple[Poses, Intrinsics]:
        decoding, options, observation = self.decoding, self.decoding.options, self.decoding.observation
        c2w, intrinsics = decoding.codec.decode_cameras(
            self.latents["ray"][0], decoding.view, shared=not options.zoom, averaged=options.ray_decoding == "averaged"
        )
        c2w, intrinsics = c2w[decoding.positions], intrinsics[decoding.positions]
        has_camera = observation.has_pose & observation.has_intrinsics
        source, target = c2w[:1], np.eye(4)[None]
        if has_camera.any():
            source, target = c2w[has_camera], observation.c2w[has_camera]
        return align_poses(source, target, decoding.length_unit).transform_poses(c2w), intrinsics


def collect_samples(samples: Iterable[Sample]) -> list[Sample]:
    """Exhaust `samples`, fitting each one's cameras on the thread pool while the next is denoised."""

    def fit_cameras(sample: Sample) -> Sample:
        _ = sample.c2w
        return sample

    return list(threaded_map(fit_cameras, samples))
