"""The network's inputs for a training clip, with the errors that a real solution has in its cameras and depth."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.depth.propagation import GreyView
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import make_poses
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.imaging.morphology import dilate_mask
from ugg4d.matching.optical_flow import warp_image
from ugg4d.runtime.array_types import Flags, Float32, Map, Mask, Poses
from ugg4d.segmentation.motion_cues import IMAGE_CHANNELS, FlowNeighbour, compute_motion_cues
from ugg4d.training.motion.dataset import MotionExample

_PAUSE_PROBABILITY = 0.45


@dataclass(frozen=True)
class AugmentedClip:
    cues: Float32[np.ndarray, "T CUE_CHANNELS h w"]
    neighbours: list[dict[int, FlowNeighbour]]
    """For each frame, by frame index and in the order of the cues."""
    features: Float32[np.ndarray, "T rows columns D"]
    motion: Float32[np.ndarray, "T h w"]
    paused: Flags
    """The frames in which the subjects appear static, so that only the context shows that they move."""


def augment_clip(example: MotionExample, rng: np.random.Generator) -> AugmentedClip:
    example = _mirror_clip(example) if rng.random() < 0.5 else example
    colour, flows, true_depth = example["colour"], example["flows"], example["true_depth"]
    count, size = len(colour), colour.shape[2:0:-1]
    c2w = _perturb_poses(example["c2w"], float(np.median(true_depth[true_depth > 0][::16])), rng)
    greys = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in colour]
    views = [GreyView(greys[i], Camera(c2w[i], example["intrinsics"][i], size)) for i in range(count)]
    neighbours = []
    for frame in range(count):
        earlier = {frame - 1: FlowNeighbour(views[frame - 1], *flows[frame - 1, ::-1])} if frame else {}
        later = {frame + 1: FlowNeighbour(views[frame + 1], *flows[frame])} if frame + 1 < count else {}
        neighbours.append(earlier | later if rng.random() < 0.5 else later | earlier)

    colour = (colour[..., rng.permutation(3)] * rng.uniform(0.6, 1.3) + rng.uniform(-25, 25, 3)).clip(0, 255)
    depths, cues = example["sharp_depth" if rng.random() < 0.55 else "coarse_depth"], []
    relief, detail, noise = np.exp(rng.normal(-0.1, 0.25)), rng.uniform(0.4, 1.2), 0.35 * rng.random() ** 2
    for frame, others in enumerate(neighbours):
        source = int(rng.choice(list(others)))  # a prior is often propagated from another frame
        depth = warp_image(depths[source], others[source].forward) if rng.random() < 0.15 else depths[frame]
        depth = _align_depth(
            _distort_depth(depth, relief, detail, noise, rng), true_depth[frame], example["motion"][frame] == 0, rng
        )
        cues.append(
            compute_motion_cues(views[frame], colour[frame].astype(np.uint8), depth, list(others.values())).channels
        )
    paused = np.zeros(count, bool)
    if example["motion"].any() and rng.random() < _PAUSE_PROBABILITY:
        paused[: rng.integers(1, count // 2 + 1)] = True
        paused = np.roll(paused, rng.integers(count))
    for frame in np.flatnonzero(paused).tolist():
        _hide_motion(cues[frame][IMAGE_CHANNELS:], example["motion"][frame] > 0, rng)
    return AugmentedClip(np.stack(cues), neighbours, example["features"], example["motion"] / np.float32(255), paused)


def _hide_motion(flow_cues: Float32[np.ndarray, "C h w"], mask: Mask, rng: np.random.Generator) -> None:
    """Overwrite `flow_cues` around `mask`, or around its upper part, with those of static pixels beside it."""
    height, width = mask.shape
    pending = dilate_mask(mask, 6)
    static = ~pending
    pending[int(height * rng.uniform(0.4, 1.6)) :] = False
    for shift in rng.permutation(np.arange(1, 6)) * width // 6:
        rows, columns = np.nonzero(pending & np.roll(static, shift, 1))
        flow_cues[:, rows, columns], pending[rows, columns] = flow_cues[:, rows, columns - shift], False


def _mirror_clip(example: MotionExample) -> MotionExample:
    maps: Sequence[str] = ("colour", "motion", "true_depth", "coarse_depth", "sharp_depth", "features")
    mirror, intrinsics = np.diag([-1.0, 1, 1, 1]), example["intrinsics"].copy()
    intrinsics[:, 0, 2] = example["colour"].shape[2] - intrinsics[:, 0, 2]
    return {name: np.ascontiguousarray(example[name][:, :, ::-1]) for name in maps} | {
        "flows": example["flows"][:, :, :, ::-1] * np.array([-1, 1], np.float32),
        "c2w": mirror @ example["c2w"] @ mirror,
        "intrinsics": intrinsics,
    }


def _perturb_poses(c2w: Poses, scene_depth: float, rng: np.random.Generator) -> Poses:
    """Add heavy-tailed noise. Part of it trades rotation for translation, which matches barely constrain."""
    sigma, shape = min(2.5e-4 * rng.lognormal(0, 1.2), 5e-3), (len(c2w), 3)
    rotations, translations, ambiguous = rng.normal(0, sigma, (3, *shape))
    rotations[:, :2] += 3 * ambiguous[:, :2]
    translations[:, :2] += 3 * ambiguous[:, 1::-1] * (-1, 1)
    return c2w @ make_poses(np.stack([cv2.Rodrigues(vector)[0] for vector in rotations]), scene_depth * translations)


def _distort_depth(depth: Map, relief: float, detail: float, noise: float, rng: np.random.Generator) -> Map:
    """The model is less accurate on real images: scale its `relief` and local `detail`, and add smooth `noise`."""
    log_depth = np.log(depth.clip(1e-3))
    smooth = cv2.blur(log_depth, (41, 41))
    field = cv2.resize(
        rng.normal(0, noise, (3, 4)).astype(np.float32), depth.shape[::-1], interpolation=cv2.INTER_CUBIC
    )
    return np.exp(relief * (smooth + detail * (log_depth - smooth)) + field).astype(np.float32)


def _align_depth(depth: Map, true_depth: Map, static: Mask, rng: np.random.Generator) -> Map:
    """Imitate bundle adjustment, which fits a scale and a smooth correction of `depth` to the static scene."""
    log_depth, valid = np.log(depth.clip(1e-3)), static & (true_depth > 0)
    valid = valid if valid.sum() > 100 else true_depth > 0
    offsets = np.log(true_depth[valid][::7] / depth[valid][::7].clip(1e-3))
    scale = np.median(offsets) if len(offsets) else 0.0
    basis = np.dstack([make_pixel_centres(depth.shape[::-1]) / max(depth.shape), log_depth])
    basis -= basis[valid][::7].mean(0) if len(offsets) else 0
    samples = basis[valid][::7]
    normal = samples.T @ samples + (0.01 * len(samples) + 1) * np.eye(3)
    correction = rng.random() * np.linalg.solve(normal, samples.T @ (offsets - scale).clip(-0.4, 0.4))
    return np.exp(log_depth + basis @ correction + scale + rng.normal(0, 0.05), dtype=np.float64).astype(np.float32)
