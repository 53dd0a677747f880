import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from scipy.special import expit

from tests.wall_scene import BOARD_Z, ROOM_TO_WORLD, WALL_Z, make_wall_scene, project_points, to_room_frame
from ugg4d import UserError
from ugg4d.fusion.contracted_grid import ContractedGrid
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Provenance

pytest.importorskip("fast_simplification")
pytest.importorskip("skimage")

VOXEL_SIZE = 1.5 * WALL_Z / 128


def make_dense_scene(length=6, **options):
    """Return a scene with exact depth, marked as dense so that the export skips stereo."""
    return make_wall_scene(length, provenance=Provenance("nano", "abc", 0, {"dense": True}), **options)


def replace_maps(scene, **maps):
    return replace(scene, maps=replace(scene.maps, **{name: Stack.wrap(value) for name, value in maps.items()}))


def export_mesh(scene, path, **options):
    summary = scene.export("mesh", path, **options)
    mesh = trimesh.load(path, force="mesh", process=False)
    assert summary.faces == len(mesh.faces)
    return mesh


def compute_surface_distances(points):
    return np.abs(to_room_frame(points)[:, 2:] - [WALL_Z, BOARD_Z]).min(1)


def compute_colour_errors(scene, points, colours):
    """Compare `colours` with the middle frame, at the `points` that are visible in it."""
    frame = len(scene) // 2
    pixels = project_points(scene, frame, points).astype(np.float32)[:30_000, None] - 0.5
    depth = ((points - scene.c2w[frame, :3, 3]) @ scene.c2w[frame, :3, 2])[:30_000]
    visible = np.abs(cv2.remap(scene.depth[frame], pixels, None, cv2.INTER_LINEAR)[:, 0] - depth) < 0.05
    assert visible.mean() > 0.6
    expected = cv2.remap(scene.frames[frame], pixels, None, cv2.INTER_LINEAR)[:, 0]
    return np.abs(expected - colours[:30_000, :3].astype(float))[visible]


def test_mesh_matches_static_surface_without_bridging_depth_edges(tmp_path):
    scene = make_dense_scene()
    mesh = export_mesh(scene, tmp_path / "scan.ply")
    assert (
        compute_surface_distances(mesh.vertices).max() < 2 * VOXEL_SIZE
        and np.median(compute_surface_distances(mesh.vertices)) < 0.003
    )
    on_board = to_room_frame(mesh.triangles_center)[:, 2] < 3
    assert mesh.area_faces[on_board].sum() == pytest.approx(0.8**2, rel=0.2)
    assert mesh.area_faces[~on_board].sum() > 9  # The wall area that is visible in at least two views.
    assert np.median(mesh.face_normals @ ROOM_TO_WORLD[:3, 2]) < -0.99
    assert mesh.body_count == 2  # The blocks are welded.
    assert compute_colour_errors(scene, mesh.vertices, mesh.visual.vertex_colors).mean() < 3


def test_fusion_averages_noise_and_removes_floaters_and_edge_ramps(tmp_path):
    scene = make_dense_scene(12, mover=False)
    depth = np.stack([cv2.blur(depth, (3, 3)) for depth in scene.depth])
    depth *= np.random.default_rng(0).normal(1, 0.005, depth.shape).astype(np.float32)
    depth[3, 10:30, 10:30] = 3.2
    errors = compute_surface_distances(export_mesh(replace_maps(scene, depth=depth), tmp_path / "scan.ply").vertices)
    assert errors.max() < 0.25 and errors.std() < 0.02 and np.median(errors) < 0.007


def test_masked_pixels_and_untrusted_frames_add_neither_surface_nor_colour(tmp_path):
    scene = make_dense_scene(translation=0, mover=False)
    depth, confidence, frames = scene.depth[:], scene.maps.confidence[:], scene.frames[:]
    depth[:, :20], confidence[:, :, :16] = 0, 0
    depth[3:], frames[3:] = 1, 255
    changed = replace(scene, frames=Stack.wrap(frames), trusted=np.arange(6) < 3)
    mesh = export_mesh(replace_maps(changed, depth=depth, confidence=confidence), tmp_path / "scan.ply")
    assert (project_points(scene, 0, mesh.vertices).min(0) > [30, 19]).all()
    assert compute_surface_distances(mesh.vertices).max() < 2 * VOXEL_SIZE
    assert compute_colour_errors(scene, mesh.vertices, mesh.visual.vertex_colors).mean() < 3


@pytest.mark.parametrize("name", ["my scan #1.obj", "scan.GLB"])
def test_texture_exposure_is_uniform_and_mesh_is_levelled(tmp_path, name):
    scene = make_dense_scene(mover=False)
    gains = np.array([0.85, 1.15, 0.87, 1, 1 / 0.85, 1])[:, None, None, None]
    uneven = replace(scene, frames=Stack.wrap((scene.frames[:] * gains).round().astype(np.uint8)))
    mesh = export_mesh(uneven, tmp_path / name, faces=3000)
    assert 2500 < len(mesh.faces) <= 3000
    scene.export("glb", tmp_path / "cloud.glb")
    levelling = trimesh.load(tmp_path / "cloud.glb").graph["Points"][0]
    points, faces = trimesh.sample.sample_surface(mesh, 5000, seed=0)
    barycentric = trimesh.triangles.points_to_barycentric(mesh.triangles[faces], points)
    uv = (mesh.visual.uv[mesh.faces[faces]] * barycentric[..., None]).sum(1)
    material = mesh.visual.material
    image = np.array(material.image if name.endswith("obj") else material.baseColorTexture)
    texels = ((uv * [1, -1] + [0, 1]) * image.shape[1::-1] - 0.5).astype(np.float32)
    colours = cv2.remap(image, texels[:, None], None, cv2.INTER_LINEAR)[:, 0]
    world = trimesh.transform_points(points, np.linalg.inv(levelling))
    assert np.quantile(compute_surface_distances(world), 0.95) < 0.02
    assert compute_colour_errors(scene, world, colours).mean() < 5


def test_obj_export_does_not_overwrite_foreign_material_file(tmp_path):
    (tmp_path / "scan.mtl").write_text("mine")
    with pytest.raises(UserError, match=r"scan\.mtl"):
        make_dense_scene().export("mesh", tmp_path / "scan.obj", overwrite=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("scan.mtl", "mine")]


def test_splats_are_flat_discs_that_cover_the_surface(tmp_path):
    scene = make_dense_scene()
    summary = scene.export("splat", tmp_path / "splat.ply")
    rows = trimesh.load(tmp_path / "splat.ply").metadata["_ply_raw"]["vertex"]["data"]
    assert len(rows) == summary.splats and len(rows.dtype.names) == 62

    def stack_columns(prefix):
        return np.stack([rows[name] for name in rows.dtype.names if name.startswith(prefix)], 1)

    points, sizes = stack_columns(("x", "y", "z")), np.exp(stack_columns("scale"))
    thin_axes = Rotation.from_quat(stack_columns("rot"), scalar_first=True).apply([0, 0, 1])
    assert np.median(np.abs(thin_axes @ ROOM_TO_WORLD[:3, 2])) > 0.999
    assert (sizes[:, 2] < sizes[:, 0] / 5).all()
    assert compute_colour_errors(scene, points, 255 * (0.5 + 0.28209479 * stack_columns("f_dc"))).mean() < 3
    probes = np.random.default_rng(0).uniform([-1, 0, WALL_Z], [-0.5, 0.5, WALL_Z], (50, 3))
    distances = np.linalg.norm(probes[:, None] - to_room_frame(points), axis=-1) / sizes[:, 0]
    assert (1 - expit(rows["opacity"]) * np.exp(-(distances**2) / 2)).prod(1).max() < 0.05


def test_stereo_runs_for_scene_without_dense_depth(tmp_path):
    scene = make_wall_scene(4, mover=False)
    depth = scene.depth[:] * np.float32(1.03)
    errors = compute_surface_distances(export_mesh(replace_maps(scene, depth=depth), tmp_path / "scan.ply").vertices)
    assert np.median(errors) < 0.04  # 0.12 without stereo


@pytest.mark.parametrize(
    ("to", "name", "options", "message"),
    [
        ("mesh", "scan.stl", {}, "must end in"),
        ("mesh", "scan.glb", {"faces": 3}, "at least 100"),
        ("mesh", "scan.glb", {"faces": "many"}, "faces must be"),
        ("ply", "scan.ply", {"faces": 500}, "only mesh"),
        ("mesh", "scan.obj", {}, "no surface"),
    ],
)
def test_invalid_export_is_rejected(tmp_path, to, name, options, message):
    scene = replace_maps(make_dense_scene(2), depth=np.zeros((2, 8, 8), np.float32))
    with pytest.raises(UserError, match=message):
        scene.export(to, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_missing_mesh_extra_gives_one_line_error(tmp_path):
    make_wall_scene(2).save(tmp_path / "out")
    script = "import sys; sys.modules['fast_simplification'] = None; from ugg4d.cli.main import run; run()"
    command = [sys.executable, "-c", script, "export", tmp_path / "out", "--to", "mesh"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1 and process.stderr.count("\n") == 1 and "[mesh] extra" in process.stderr


def test_contracted_grid_round_trips_distant_points_with_few_cells():
    grid, points = ContractedGrid(np.ones(3), 2, 0.01), np.geomspace(0.1, 1e4, 30)[:, None] * [1, -2, 3]
    assert np.allclose(grid.to_world(grid.from_world(points)), points)
    assert np.abs(grid.from_world(points)).max() < 2000
