"""The validated input of a job: frames and any known geometry."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ugg4d.findings import Finding
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.poses import project_to_rotation
from ugg4d.imaging.masks import as_mask, intersect_masks
from ugg4d.runtime.array_types import Flags, Image, Intrinsics, Map, Mask, Points, Poses, Series, Size, Sizes
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import DiskBackedStack, SparseStack, Stack

Units = Literal["relative", "metric", "given"]
"""Lengths are up to scale, in metres, or in the unit of the caller's cameras or depth."""


class Observation:
    """Any subset of a clip's frames, depth maps, masks, poses and intrinsics, and a prompt.

    The first five take arrays or tensors: one entry per frame (None where it is unknown), or a
    dict from frame index to entry. Poses and intrinsics that contain NaN are unknown too, and one
    3 x 3 matrix applies to every frame.

    Args:
        frames: RGB, [H,W,3] or [3,H,W], as uint8 or as floats in [0, 1]. They may differ in size.
        depth: Along the optical axis, covering the whole frame at any size. 0 and NaN mean unknown.
        masks: Covering the whole frame at any size. Black, 0 or False is masked: it does not affect the
            cameras, and gets no depth. A frame's alpha channel is a mask too.
        c2w: Camera-to-world, OpenCV axes.
        intrinsics: Each in its own frame's pixels, with pixel centres at +0.5.
        length: The clip's frame count, if it extends past the last known entry.
        image_size: (width, height). Needed only when there are no frames.
        timestamps: Seconds, one per frame.
        names: The frames' file names.
        focal_hints: Approximate focal lengths in pixels, such as EXIF's: one for all frames, or one each
            with NaN where it is unknown. They are priors, not constraints.
        lens_names: For each frame, an identifier of its camera, lens and zoom setting, or None.
        distortion: For each frame, the lens distortion that was removed from it, or None.
        is_depth_undistorted: Whether `depth` describes undistorted images, even if `frames` are still distorted.
        gps_offsets: [T,3] metres east, north and up from any one point, with NaN where unknown.
        is_video: Whether the frames came from a video file, and so are in order and from one camera.
        metric: Whether the given depth and poses are in metres.
        source: The frames' origin, recorded in the result's provenance.
        findings: Diagnostics from reading the input.
    """

    def __init__(
        self,
        frames: Any = None,
        *,
        depth: Any = None,
        masks: Any = None,
        c2w: Any = None,
        intrinsics: Any = None,
        prompt: str | None = None,
        length: int | None = None,
        image_size: Size | None = None,
        timestamps: Any = None,
        names: Sequence[str] | None = None,
        focal_hints: Any = None,
        lens_names: Sequence[str | None] | None = None,
        distortion: Sequence[Distortion | None] | None = None,
        is_depth_undistorted: bool = False,
        gps_offsets: Any = None,
        is_video: bool = False,
        metric: bool = False,
        source: str | None = None,
        findings: Sequence[Finding] = (),
    ) -> None:
        single_intrinsics = _get_single_matrix(intrinsics)
        per_frame = {"frames": frames, "depth maps": depth, "poses": c2w, "timestamps": timestamps}
        per_frame |= {"names": names, "lens names": lens_names, "lenses": distortion, "masks": masks}
        per_frame["GPS fixes"] = gps_offsets
        per_frame["focal hints"] = focal_hints if np.ndim(focal_hints) else None
        if single_intrinsics is None:
            per_frame["intrinsics"] = intrinsics
        self.length = _resolve_length(per_frame, length)
        if single_intrinsics is not None:
            intrinsics = [single_intrinsics] * self.length

        self.frames: SparseStack = _as_slots(frames, _as_image)
        self.depth: SparseStack = _as_slots(depth, _as_depth)
        self.masks: SparseStack = intersect_masks(_as_slots(masks, as_mask), _extract_alpha_masks(frames))
        self.c2w: Poses = _as_matrices(c2w, self.length, _as_pose, 4)
        self.intrinsics: Intrinsics = _as_matrices(intrinsics, self.length, _as_intrinsics, 3)
        self.timestamps: Series | None = None if timestamps is None else to_numpy(timestamps).astype(float)
        self.image_size: Size | None = self.frames.stack.image_size if self.frames else image_size
        if self.image_size is None and self.depth:
            self.image_size = self.depth.stack.image_size
        if single_intrinsics is not None and len(np.unique(self.frames.stack.image_sizes, axis=0)) > 1:
            raise UserError("the frames differ in size: pass intrinsics as one matrix per frame")
        self.focal_hints: Series = np.full(self.length, np.nan if focal_hints is None else focal_hints, float)
        self.lens_names = (None,) * self.length if lens_names is None else tuple(lens_names)
        self.distortion = tuple(distortion) if distortion and any(distortion) else None
        self.is_depth_undistorted = is_depth_undistorted
        self.gps_offsets: Points | None = None if gps_offsets is None else np.array(gps_offsets, float)
        self.prompt, self.names, self.is_video = prompt, names, is_video
        self.metric, self.source = metric, source
        self.findings = tuple(findings)

    def get_frame_size(self, frame: int) -> Size:
        """Return a frame's size without decoding it. An unknown frame has `image_size`, or else (0, 0)."""
        return self.frames.get_size(frame) if frame in self.frames else self.image_size or (0, 0)

    @property
    def image_sizes(self) -> Sizes:
        return np.array([self.get_frame_size(frame) for frame in range(self.length)])

    @property
    def has_frame(self) -> Flags:
        return np.isin(np.arange(self.length), list(self.frames))

    @property
    def has_depth(self) -> Flags:
        return np.isin(np.arange(self.length), list(self.depth))

    @property
    def has_pose(self) -> Flags:
        return ~np.isnan(self.c2w[:, 0, 0])

    @property
    def has_intrinsics(self) -> Flags:
        return ~np.isnan(self.intrinsics[:, 0, 0])

    @property
    def units(self) -> Units:
        """The unit that the given geometry defines. Poses without translation define none."""
        centres = self.c2w[self.has_pose, :3, 3]
        if not self.depth and not (centres != centres[:1]).any():
            return "relative"
        return "metric" if self.metric else "given"

    def replace(self, **changes: Any) -> "Observation":
        """Return a copy with the constructor arguments in `changes` replaced."""
        return Observation(**(vars(self) | changes))

    def mask_out(self, excluded: Mask | Mapping[int, Mask]) -> "Observation":
        """Return a copy that also masks the `excluded` pixels: one mask for all frames, or masks by frame index."""
        by_frame = excluded if isinstance(excluded, Mapping) else dict.fromkeys(range(self.length), excluded)
        frames = list(by_frame)
        keep_masks = SparseStack(frames, Stack(len(frames), lambda index: ~by_frame[frames[index]]))
        return self.replace(masks=intersect_masks(self.masks, keep_masks))

    def take(self, indices: Sequence[int] | np.ndarray) -> "Observation":
        """Return the clip of the frames at `indices`, which may repeat."""
        selected = [int(i) for i in indices]
        return self.replace(
            frames=self.frames.take(selected),
            depth=self.depth.take(selected),
            masks=self.masks.take(selected),
            c2w=self.c2w[selected],
            intrinsics=self.intrinsics[selected],
            length=len(selected),
            timestamps=None if self.timestamps is None else self.timestamps[selected],
            names=self.names and [self.names[i] for i in selected],
            focal_hints=self.focal_hints[selected],
            gps_offsets=None if self.gps_offsets is None else self.gps_offsets[selected],
            lens_names=[self.lens_names[i] for i in selected],
            distortion=self.distortion and [self.distortion[i] for i in selected],
        )


def to_numpy(value: Any) -> np.ndarray:
    """Convert an array-like, or a tensor on any device, without importing torch."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() and value.element_size() < 4 else value
        return value.numpy()
    return np.asarray(value)


def _get_single_matrix(intrinsics: Any) -> np.ndarray | None:
    if intrinsics is None or isinstance(intrinsics, Mapping) or any(row is None for row in intrinsics):
        return None
    matrices = np.stack([to_numpy(row) for row in intrinsics])
    return matrices if matrices.ndim == 2 else None


def _resolve_length(per_frame: dict[str, Any], length: int | None) -> int:
    counts = {name: len(v) for name, v in per_frame.items() if v is not None and not isinstance(v, Mapping)}
    if length is not None:
        counts["as the length"] = length
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{count} {name}" for name, count in counts.items())
        raise UserError(f"the counts disagree: {listing}")
    frame_indices = [frame for value in per_frame.values() if isinstance(value, Mapping) for frame in value]
    length = next(iter(counts.values()), max(frame_indices, default=0) + 1)
    if length < 1:
        raise UserError(f"a clip needs at least one frame, got length {length}")
    if out_of_range := [frame for frame in frame_indices if not 0 <= frame < length]:
        raise UserError(f"frame {out_of_range[0]} is outside a clip of {length} frames")
    return length


def _to_frame_dict(value: Any) -> dict[int, Any]:
    items = value.items() if isinstance(value, Mapping) else enumerate([] if value is None else value)
    return dict(sorted((int(frame), entry) for frame, entry in items if entry is not None))


def _as_slots(value: Any, convert: Callable[[np.ndarray], np.ndarray]) -> SparseStack:
    # Stacks come from ugg4d's readers: they are already validated, and must stay lazy.
    if isinstance(value, SparseStack):
        return value
    if isinstance(value, Stack):
        return SparseStack(range(len(value)), value)
    # Copy, as the caller may reuse its buffer; to disk, as the caller already has the whole clip in memory.
    entries = _to_frame_dict(value)
    return SparseStack(
        entries,
        DiskBackedStack.from_iterable(convert(to_numpy(e)) for e in entries.values()) if entries else Stack.wrap([]),
    )


def _extract_alpha_masks(frames: Any) -> SparseStack:
    entries = {} if isinstance(frames, SparseStack | Stack) else _to_frame_dict(frames)
    with_alpha = {frame: entry for frame, entry in entries.items() if _get_channel_count(np.shape(entry)) == 4}
    return _as_slots(with_alpha, lambda image: _as_uint8(image)[..., 3] > 127)


def _get_channel_count(shape: tuple[int, ...]) -> int | None:
    return next((shape[axis] for axis in (2, 0) if len(shape) == 3 and shape[axis] in (3, 4)), None)


def _as_image(image: np.ndarray) -> Image:
    return np.ascontiguousarray(_as_uint8(image)[..., :3])


def _as_uint8(image: np.ndarray) -> np.ndarray:
    """Convert `image` to uint8 [H,W,3] or [H,W,4]."""
    if not image.ndim:
        raise UserError(f"a frame must be an image, not {type(image.item()).__name__}")
    if image.ndim == 2:
        image = np.repeat(image[..., None], 3, -1)
    if _get_channel_count(image.shape) not in (None, image.shape[-1]):
        image = image.transpose(1, 2, 0)
    if image.ndim != 3 or image.shape[2] not in (3, 4):
        raise UserError(f"a frame must be [H,W,3] or [3,H,W], not {list(image.shape)}")
    if image.dtype != np.uint8:
        if image.dtype.kind != "f" or not -1e-3 <= image.min() <= image.max() <= 1 + 1e-3:
            raise UserError(f"frames must be uint8, or floats from 0 to 1, got other {image.dtype} values")
        image = (image.clip(0, 1) * 255).round().astype(np.uint8)
    return image


def _as_depth(depth: np.ndarray) -> Map:
    if depth.ndim != 2:
        raise UserError(f"a depth map must be [H,W], not {list(depth.shape)}")
    return np.where(np.isfinite(depth) & (depth > 0), depth, 0).astype(np.float32)


def _as_matrices(value: Any, length: int, validate: Callable[[np.ndarray], np.ndarray], matrix_size: int) -> np.ndarray:
    matrices = np.full((length, matrix_size, matrix_size), np.nan)
    for frame, entry in _to_frame_dict(value).items():
        matrix = to_numpy(entry).astype(float)
        if not np.isnan(matrix).any():
            matrices[frame] = validate(matrix)
    return matrices


def _as_pose(pose: np.ndarray) -> np.ndarray:
    if pose.shape not in ((4, 4), (3, 4)) or not np.isfinite(pose).all():
        raise UserError(f"a pose must be a finite 4 x 4 matrix, not one of shape {list(pose.shape)}")
    if not np.allclose(project_to_rotation(pose[:3, :3]), pose[:3, :3], atol=1e-2):
        raise UserError("a pose's 3 x 3 block is not a rotation: it is scaled, mirrored or sheared")
    if not np.allclose(pose[3:], [0, 0, 0, 1], atol=1e-4):
        raise UserError(f"a pose's last row is not 0 0 0 1, but {pose[3]}: is the matrix transposed?")
    return np.vstack([pose[:3], [0, 0, 0, 1]])


def _as_intrinsics(intrinsics: np.ndarray) -> np.ndarray:
    if intrinsics.shape != (3, 3) or not np.isfinite(intrinsics).all():
        raise UserError(f"intrinsics must be a finite 3 x 3 matrix, not one of shape {list(intrinsics.shape)}")
    if min(intrinsics[0, 0], intrinsics[1, 1]) <= 0 or not np.allclose(intrinsics[2], [0, 0, 1], atol=1e-4):
        raise UserError(f"intrinsics need positive focal lengths and a last row of 0 0 1, got {intrinsics.tolist()}")
    return intrinsics
