from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from ugg4d.data.procedural import procedural_clip, random_shot, raycast, render, render_shots
from ugg4d.data.procedural.render import Renderer
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.shots import ENVIRONMENTS
from ugg4d.data.procedural.terrain import Terrain
from ugg4d.data.procedural.trajectories import look_at
from ugg4d.data.procedural.world import Light, Material, Shape, World
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle, transform_points
from ugg4d.geometry.projection import make_intrinsics, make_pixel_centres, unproject_depth

SIZE = (84, 60)
GREY = Material((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def render_world_points(solids, eye, subject):
    world = World(solids, np.array(eye, float), np.array(subject, float))
    c2w, intrinsics = look_at(world.eye, world.subject), make_intrinsics(90, SIZE)
    depth = Renderer([world]).render(c2w[None, None], intrinsics[None, None], np.zeros(1), SIZE).depth[0, 0].numpy()
    return transform_points(c2w, unproject_depth(depth.astype(float), intrinsics))[depth > 0]


SURFACES = {
    Shape.BOX: lambda x, y, z: np.abs([x, y, z]).max(0),
    Shape.BALL: lambda x, y, z: np.sqrt(x * x + y * y + z * z),
    Shape.LEAVES: lambda x, y, z: np.sqrt(x * x + y * y + z * z),
    Shape.TUBE: lambda x, y, z: np.maximum(np.hypot(x, z), np.abs(y)),
    Shape.CONE: lambda x, y, z: 2 * np.hypot(x, z) + y,
}


@pytest.mark.parametrize("shape", SURFACES)
def test_unprojected_depth_lies_on_shape_surface(shape):
    node = SceneNode(Rng(0))
    node.add(shape, (0.2, 0.1, 4), (0.6, 0.9, 0.4), GREY, (0.5, 0.3, 0.2))
    solids = node.build_solids()
    local = np.linalg.solve(solids.axes[0], (render_world_points(solids, (0, 0, 0), (0, 0, 4)) - solids.centre).T)
    assert local.shape[1] > 300
    np.testing.assert_allclose(SURFACES[shape](*local), 1, atol=1e-4)


def test_terrain_is_watertight_and_matches_interpolated_height():
    terrain = Terrain.sample(Rng(1), 0.3, 0.2)
    points = render_world_points(terrain.build_solids(GREY), (0, 12, -9), (0, 0, 0))
    assert len(points) == SIZE[0] * SIZE[1]
    np.testing.assert_allclose(points[::7, 1], [terrain.interpolate_height(x, z) for x, _, z in points[::7]], atol=5e-3)


def test_tile_culling_preserves_depth(monkeypatch):
    shot = random_shot(5, 1, place="room")
    shot = replace(shot, world=replace(shot.world, light=Light()))
    culled = render_shots([shot], (56, 42)).depth
    monkeypatch.setattr(
        raycast, "_compute_tile_overlap", lambda centre, axes, axis, n: torch.ones(*centre.shape[:2], n) > 0
    )
    assert torch.equal(render_shots([shot], (56, 42)).depth, culled)


def test_ground_truth_flow_matches_dis_flow():
    clip = procedural_clip(1, frames=6, size=(160, 120), camera="walk", moving=1)
    estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    estimator.setFinestScale(0)
    estimated = estimator.calc(*(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in clip.rgb[2:4]), None)
    error = np.linalg.norm(estimated - clip.flow(2, 3), axis=-1)
    assert np.median(error[~clip.motion[2]]) < 0.1
    assert np.median(error[clip.motion[2]]) < 0.4


@pytest.mark.parametrize("fraction", [0.1, 0.3])
def test_crossing_box_covers_requested_fraction_and_violates_epipolar_constraint(fraction):
    clip = procedural_clip(2, frames=3, size=SIZE, camera="truck", crossing=fraction)
    np.testing.assert_allclose(clip.motion.mean((1, 2)), fraction, rtol=0.1)
    first, second = (Camera(clip.c2w[frame], clip.intrinsics[frame], SIZE) for frame in (0, 1))
    static_flow = first.compute_rigid_flow(second, clip.depth[0])
    np.testing.assert_allclose(clip.flow(0, 1)[~clip.motion[0]], static_flow[~clip.motion[0]], atol=1e-3)
    assert np.abs(static_flow[..., 1]).max() < 1e-3
    assert clip.flow(0, 1)[clip.motion[0], 1].min() > 3


@pytest.mark.parametrize(
    ("camera", "translates", "rotates"),
    [
        ("walk", True, True),
        ("orbit", True, True),
        ("truck", True, False),
        ("pan", False, True),
        ("still", False, False),
    ],
)
def test_camera_motion_has_expected_translation_and_rotation(camera, translates, rotates):
    clip = procedural_clip(0, frames=3, size=(14, 14), camera=camera, moving=0)
    relative = compute_relative_pose(clip.c2w[0], clip.c2w[-1])
    assert (np.linalg.norm(relative[:3, 3]) > 0.1) == translates
    assert (compute_rotation_angle(relative[:3, :3]) > 0.1) == rotates
    assert not clip.motion.any()


def test_explicit_cameras_render_same_scene():
    clip = procedural_clip(3, frames=3, size=SIZE, moving=0)
    reversed_clip = procedural_clip(3, size=SIZE, moving=0, c2w=clip.c2w[::-1], intrinsics=clip.intrinsics[0])
    np.testing.assert_allclose(reversed_clip.depth[::-1], clip.depth, rtol=1e-5)
    np.testing.assert_allclose(reversed_clip.rgb[::-1], clip.rgb, atol=1)


def test_supersampling_smooths_colour_and_keeps_depth():
    aliased, supersampled = (procedural_clip(3, frames=1, size=SIZE, supersample=n) for n in (1, 2))
    np.testing.assert_array_equal(aliased.depth, supersampled.depth)
    assert 0 < np.abs(aliased.rgb.astype(int) - supersampled.rgb).mean() < 10


@pytest.fixture(scope="module")
def shots():
    return [random_shot(seed, 3, place=environment) for seed, environment in enumerate(ENVIRONMENTS, 1)]


@pytest.fixture(scope="module")
def batch(shots):
    return render_shots(shots, SIZE)


def test_every_environment_renders_valid_images(batch):
    assert 0 <= batch.rgb.min() <= batch.rgb.max() <= 1
    assert (batch.rgb.flatten(1).std(1) > 0.04).all()
    assert ((batch.depth > 0).flatten(1).float().mean(1) > 0.3).all()
    assert (batch.depth[:2] > 0.1).all(), "rooms are closed, and the camera is outside every solid"


def test_shot_depends_only_on_seed(batch):
    unbatched = render_shots([random_shot(1, 3, place="room")], SIZE)
    torch.testing.assert_close(unbatched.depth[0], batch.depth[0])
    torch.testing.assert_close(unbatched.rgb[0], batch.rgb[0], atol=0.01, rtol=0)


def test_batch_flow_equals_clip_flow_and_is_photoconsistent(batch):
    flow, visible = batch.flow(-1)
    assert not visible[:, 0].any()
    assert not flow[:, 0].any()
    for index in range(len(flow)):
        clip, visible_mask = batch.clip(index), visible[index, 1].numpy()
        np.testing.assert_allclose(
            flow[index, 1].movedim(0, -1)[visible_mask], clip.flow(1, 0)[visible_mask], atol=0.02
        )
        warped = cv2.remap(clip.rgb[0], make_pixel_centres(SIZE) - 0.5 + clip.flow(1, 0), None, cv2.INTER_LINEAR)
        assert visible_mask.mean() > 0.2
        assert np.median(np.abs(warped.astype(int) - clip.rgb[1])[visible_mask]) < 10


def test_compiled_renderer_has_no_graph_breaks_and_equals_eager(monkeypatch):
    shot = random_shot(1, 2, place="room")
    walls = shot.world.solids._make(column[:6] for column in shot.world.solids)
    shots = [replace(shot, world=replace(shot.world, solids=walls))]
    for module in (raycast, render):
        monkeypatch.setattr(module, "compile_cached", lambda f: torch.compile(f, backend="eager", fullgraph=True))
    torch.testing.assert_close(render_shots(shots, SIZE, compiled=True).rgb, render_shots(shots, SIZE).rgb)
