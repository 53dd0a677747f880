"""One procedural photo, with its exact depth, focal length and up direction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch

from ugg4d.data.procedural.render import Renderer
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.sensor_model import SensorModel, apply_sensor_models
from ugg4d.data.procedural.shots import sample_collision_free_path
from ugg4d.data.procedural.stills.environments import STILL_ENVIRONMENTS
from ugg4d.data.procedural.stills.lighting import sample_light_modulation
from ugg4d.data.procedural.stills.textures import load_detail_atlas, replace_basic_textures
from ugg4d.data.procedural.world import Environment, World
from ugg4d.data.procedural.world_batch import CameraBatch, SolidBatch, cast_camera_rays
from ugg4d.geometry.projection import make_intrinsics, resize_intrinsics
from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.runtime.array_types import Float, Image, Map, Pose, Poses, Size, UInt8

_OVERSAMPLING = 1.3
_OCCLUSION_TEST_SIZE = (14, 14)
_CLOSE_UP_ENVIRONMENTS = ("table", "thing", "portrait", "flat_lay", "workplace", "sofa")


@dataclass(frozen=True)
class Still:
    jpeg: UInt8[np.ndarray, " bytes"]
    depth: Map
    """In metres; 0 for sky."""
    focal: float
    """Relative to the longer side."""
    up: Float[np.ndarray, "3"]
    """In camera coordinates."""


@dataclass(frozen=True)
class StillScene:
    rng: Rng
    """Rendering continues to draw from it."""
    world: World
    c2w: Pose
    focal: float
    aspect: float
    is_close_up: bool


def decode_jpeg(jpeg: UInt8[np.ndarray, " bytes"]) -> Image:
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))


def render_random_still(
    environment: str, seed: int, area: int, multiple: int = 1, device: torch.device | str = "cpu"
) -> Still:
    """Render a key of `STILL_ENVIRONMENTS` with about `area` pixels, and sides divisible by `multiple`."""
    scene = sample_still_scene(environment, seed)
    size = compute_size_for_area((round(1000 * scene.aspect), 1000), area, multiple)
    return render_stills([scene], size, torch.device(device))[0]


def sample_still_scene(environment: str, seed: int) -> StillScene:
    rng = Rng(f"{environment} {seed}")
    focal, aspect = sample_focal_and_aspect(rng, environment)
    world, c2w = sample_unoccluded_path(rng, STILL_ENVIRONMENTS[environment](rng, focal), focal)
    return StillScene(rng, world, c2w[0], focal, aspect, environment in _CLOSE_UP_ENVIRONMENTS)


@torch.no_grad()
def render_stills(scenes: Sequence[StillScene], size: Size, device: torch.device) -> list[Still]:
    """Render `scenes` as one batch at `size`, whatever their `aspect`."""
    render_size = (round(size[0] * _OVERSAMPLING), round(size[1] * _OVERSAMPLING))
    intrinsics = np.stack([make_intrinsics(scene.focal * max(size), size) for scene in scenes])
    intrinsics, c2w = resize_intrinsics(intrinsics, size, render_size), np.stack([scene.c2w for scene in scenes])
    renderer = Renderer([scene.world for scene in scenes], device, atlas=load_detail_atlas(device))
    rendering = renderer.render(c2w[:, None], intrinsics[:, None], np.zeros(1), render_size)
    rays = CameraBatch.from_matrices(c2w[:, None], intrinsics[:, None], device).to_world[:, 0, ..., None, None]
    y, x = (torch.arange(side, device=device) + 0.5 for side in render_size[::-1])
    points = (rays[:, :, 0] * x + rays[:, :, 1] * y[:, None] + rays[:, :, 2]) * rendering.depth
    distances = [float(np.linalg.norm(scene.world.subject - scene.world.eye)) for scene in scenes]
    for row, scene in enumerate(scenes):
        modulation = sample_light_modulation(scene.rng, points[row], rendering.normal[row, 0], distances[row])
        sky_gain = scene.rng.log_uniform(1, 4)  # skies are often overexposed
        rendering.radiance[row, 0] *= torch.where(rendering.depth[row, 0] > 0, modulation, sky_gain)
    radiances, depths = rendering.radiance[:, 0].permute(0, 2, 3, 1).contiguous().cpu(), rendering.depth[:, 0].cpu()
    stills = []
    for scene, oversampled, oversampled_depth, distance in zip(scenes, radiances, depths, distances, strict=True):
        radiance = resize_image(oversampled.numpy(), size)
        depth = cv2.resize(oversampled_depth.numpy(), size, interpolation=cv2.INTER_NEAREST_EXACT)
        if scene.is_close_up and scene.rng.bernoulli(0.3):
            radiance = _apply_defocus(radiance, depth, distance, scene.rng.log_uniform(1, 5))
        stills.append(
            Still(_encode_photo(scene.rng, radiance), depth, scene.focal, scene.c2w[1, :3].astype(np.float32))
        )
    return stills


def sample_focal_and_aspect(rng: Rng, environment: str) -> tuple[float, float]:
    """Return the focal length relative to the longer side, and width / height.

    Half of the focal lengths are 24 to 30 mm (on 36 mm film), as on a phone's or a webcam's main camera.
    """
    focal_range = (0.5, 2.6) if environment in _CLOSE_UP_ENVIRONMENTS else (0.42, 1.2)
    focal = rng.log_uniform(24 / 36, 30 / 36) if rng.bernoulli(0.5) else rng.log_uniform(*focal_range)
    aspect = rng.choice([4 / 3, 4 / 3, 16 / 9, 3 / 2, rng.log_uniform(1, 2)])
    if environment in ("road", "plain") and rng.bernoulli(0.3):
        return rng.log_uniform(0.42, 0.9), rng.log_uniform(1.8, 3.5)
    return focal, 1 / aspect if rng.bernoulli(0.4 if environment == "portrait" else 0.12) else aspect


def sample_unoccluded_path(
    rng: Rng, environment: Environment, focal: float, frame_count: int = 1, speed_factor: float = 1
) -> tuple[World, Poses]:
    """Return the world with detail textures, and a path whose first frame has few occluders near the camera."""
    cpu, intrinsics = torch.device("cpu"), make_intrinsics(20 * focal, _OCCLUSION_TEST_SIZE)[None, None]
    for _ in range(6):
        world, c2w = sample_collision_free_path(rng, environment, frame_count, speed_factor)
        solids, camera = SolidBatch.from_worlds([world], cpu), CameraBatch.from_matrices(c2w[None, :1], intrinsics, cpu)
        depth = cast_camera_rays(solids, camera, torch.zeros(1), _OCCLUSION_TEST_SIZE)[0]
        if (depth < 0.45 * min(float(np.linalg.norm(world.subject - world.eye)), 8)).float().mean() < 0.25:
            break
    return replace(world, solids=replace_basic_textures(rng, world.solids)), c2w


def _apply_defocus(radiance: np.ndarray, depth: Map, focus_distance: float, sigma: float) -> np.ndarray:
    """Blur the background behind `focus_distance`, by up to `sigma` pixels at infinity."""
    blur_weight = np.where(depth > 0, (1 - 1.15 * focus_distance / np.maximum(depth, 1e-3)).clip(0, 1), 1)[..., None]
    weighted = cv2.GaussianBlur(np.dstack([radiance * blur_weight, blur_weight]).astype(np.float32), (0, 0), sigma)
    blurred = weighted[..., :3] / (weighted[..., 3:] + 1e-6)
    return (radiance + np.minimum(2 * blur_weight, 1) * (blurred - radiance)).astype(np.float32)


def _encode_photo(rng: Rng, radiance: np.ndarray) -> UInt8[np.ndarray, " bytes"]:
    base_sensor = SensorModel.sample(rng)
    sensor = base_sensor._replace(blur=rng.uniform(-0.8, 0.6), gamma=base_sensor.gamma * rng.uniform(0.9, 1.15))
    frames = torch.from_numpy(radiance).permute(2, 0, 1).contiguous()[None, None]
    pixels = apply_sensor_models(frames, [sensor], [torch.Generator().manual_seed(rng.getrandbits(32))])[0, 0]
    image = (255 * pixels.flip(0)).round().byte().permute(1, 2, 0).contiguous().numpy()
    if rng.bernoulli(0.15):
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 1.3))
    return cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, rng.randint(55, 97)))[1]
