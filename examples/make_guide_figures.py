"""Draw the figures of docs/guides: python examples/make_guide_figures.py [GUIDE...] [--work DIR]

Each figure runs its guide's commands on a procedural scene, and shows their output. This needs the test extra, and
match-move needs Blender on the PATH.
"""

import argparse
import math
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
import trimesh
from make_example import FPS, build_square, render_frames
from matplotlib.figure import Figure
from PIL import Image

from ugg4d import Scene
from ugg4d.data.procedural.patterns import Pattern
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.trajectories import compute_clip_times, look_at
from ugg4d.data.procedural.world import Material, Shape, World
from ugg4d.evaluation import Report
from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.geometry.alignment import align_poses
from ugg4d.geometry.poses import OPENCV_TO_OPENGL
from ugg4d.geometry.projection import unproject_depth
from ugg4d.geometry.viewport import Viewport, resize_image
from ugg4d.io.media.frame_source import read_frame_source
from ugg4d.io.media.mp4 import write_mp4
from ugg4d.io.preview import DepthColourMap
from ugg4d.registration.ground_plane import compute_levelling_transform
from ugg4d.tracking.grid import track_moving_grid

EXAMPLES = Path(__file__).resolve().parent
WIDTH_INCHES, MAX_BYTES = 11, 160_000
"""Figures are saved at 100 dpi."""

BLENDER_SCRIPT = """
import bpy, os
scene = bpy.context.scene
scene.objects["Scan"].hide_render, scene.cycles.samples = True, 24
bpy.ops.mesh.primitive_monkey_add(size=1.1, location=(0.1, 5.9, 0.28), rotation=(-0.62, 0, -0.3))
paint = bpy.data.materials.new("Paint")
paint.diffuse_color = (0.6, 0.06, 0.04, 1)
bpy.context.object.data.materials.append(paint)
bpy.ops.object.light_add(type="SUN", rotation=(0.5, 0.8, 0))
bpy.context.object.data.energy = 3.5
scene.world.node_tree.nodes["Background"].inputs[1].default_value = 0.35
for frame in (0, 20, 39):
    scene.frame_set(frame)
    scene.render.filepath = os.path.abspath(f"render-{frame}.png")
    bpy.ops.render.render(write_still=True)
"""


def run_ugg4d(command: str, output: str) -> None:
    """Run `command`, unless `output` exists from an earlier run."""
    if not Path(output).exists():
        subprocess.run([sys.executable, "-m", "ugg4d", *shlex.split(command), "-o", output], check=True)


def draw_panels(images: dict[str, np.ndarray], columns: int = 3) -> Figure:
    """Draw equally sized `images` in a grid, titled by their keys."""
    height, width = next(iter(images.values())).shape[:2]
    rows = math.ceil(len(images) / columns)
    figure = Figure((WIDTH_INCHES, rows * (WIDTH_INCHES / columns * height / width + 0.35)), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(rows, columns).flat, images.items(), strict=True):
        axes.imshow(image)
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def build_tower() -> World:
    """Build a knee-high model tower on a paved floor."""
    node = SceneNode(Rng(0))
    paving = Material(
        (0.1, 0.09, 0.08), (0.45, 0.42, 0.38), Pattern.STONES, (1, 1), hue_variation=0.15, noise_contrast=1
    )
    planks = Material((0.1, 0.04, 0.01), (0.55, 0.33, 0.14), Pattern.PLANKS, (0.6, 0.6), noise_contrast=1.2)
    bricks = Material(
        (0.15, 0.12, 0.1), (0.75, 0.65, 0.5), Pattern.BRICKS, (0.4, 0.4), hue_variation=0.4, noise_contrast=1.2
    )
    tiles = Material(
        (0.1, 0.01, 0.01), (0.65, 0.14, 0.06), Pattern.STONES, (0.3, 0.3), hue_variation=0.3, noise_contrast=1.2
    )
    node.add(Shape.BOX, (0, -1, 0), (20, 1, 20), paving)
    node.add_upright(Shape.TUBE, (0.36, 0.03, 0.36), planks)
    node.add_upright(Shape.BOX, (0.17, 0.09, 0.12), bricks, (0, 0.06, 0))
    for x, z, radius, height in ((-0.13, 0.06, 0.09, 0.34), (0.16, -0.1, 0.065, 0.24)):
        node.add_upright(Shape.TUBE, (radius, height / 2, radius), bricks, (x, 0.06, z))
        node.add_upright(Shape.CONE, (1.25 * radius, radius, 1.25 * radius), tiles, (x, 0.06 + height, z))
    node.add_upright(Shape.BALL, (0.06, 0.06, 0.06), tiles, (0.14, 0.06, 0.22))
    light = build_square().light._replace(shadow_radius=1.5)
    return World(node.build_solids(), np.array([0, 0.85, 1.0]), np.array([0, 0.22, 0]), light)


def draw_mesh(path: str, scene: Scene, c2w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Render the mesh file at `path` with trimesh, shaded and textured, from `c2w` in the result's world."""
    mesh, (width, height) = trimesh.load(path, force="mesh", process=False), scene.image_size
    pose = OPENCV_TO_OPENGL @ compute_levelling_transform(scene, scene.shot()) @ c2w
    rays = unproject_depth(np.ones((height, width)), scene.intrinsics[0]).reshape(-1, 3) @ pose[:3, :3].T
    centres = np.broadcast_to(pose[:3, 3], rays.shape)
    faces, pixels, points = mesh.ray.intersects_id(centres, rays, multiple_hits=False, return_locations=True)
    weights = trimesh.triangles.points_to_barycentric(mesh.triangles[faces], points)
    uv = (weights[..., None] * mesh.visual.uv[mesh.faces[faces]]).sum(1)
    light_direction = pose[:3, :3] @ trimesh.unitize([0.5, 0.6, 0.6])
    shaded, textured = np.full((2, height * width, 3), 255, np.uint8)
    shaded[pixels] = 50 + 180 * np.abs(mesh.face_normals[faces] @ light_direction)[:, None]
    textured[pixels] = trimesh.visual.uv_to_color(uv, mesh.visual.material.baseColorTexture)[:, :3]
    return shaded.reshape(height, width, 3), textured.reshape(height, width, 3)


def draw_scan() -> Figure:
    world, count = build_tower(), 24
    angles = np.append(np.arange(count), 1.5) * 2 * np.pi / count
    centres = np.column_stack([np.sin(angles), np.full(len(angles), world.eye[1]), np.cos(angles)])
    c2w = np.stack([look_at(centre, world.subject) for centre in centres])
    if not (directory := Path("photos")).exists():
        directory.mkdir()
        for index, photo in enumerate(render_frames(world, c2w[:count], np.zeros(count), (512, 384), 1.0)):
            Image.fromarray(photo).save(directory / f"{index:02}.jpg", quality=95)
    run_ugg4d("reconstruct photos --dense", "scan")
    run_ugg4d("export scan --to mesh", "scan.glb")
    scene = Scene.load("scan")
    scale = np.linalg.norm(scene.c2w[0, :3, 3] - scene.c2w[count // 2, :3, 3]) / 2
    shaded, textured = draw_mesh("scan.glb", scene, align_poses(c2w[:count], scene.c2w, scale).transform_poses(c2w[-1]))
    return draw_panels({f"One of {count} photos": scene.frames[0], "The mesh": shaded, "With its texture": textured})


def draw_match_move() -> Figure:
    run_ugg4d(f"reconstruct {shlex.quote(str(EXAMPLES / 'walk.mp4'))} --camera-height 1.7", "shot")
    run_ugg4d("export shot --to blender", "shot-blender")
    script = Path("shot-blender/build.py").resolve()
    blender = ["blender", "--background", "--python-exit-code", "1", "--python", script]
    subprocess.run([*blender, "--python-expr", BLENDER_SCRIPT], check=True, stdout=subprocess.DEVNULL)
    return draw_panels({f"Frame {frame}": np.array(Image.open(f"render-{frame}.png")) for frame in (0, 20, 39)})


def draw_animation() -> Figure:
    run_ugg4d(f"generate {shlex.quote(str(EXAMPLES / 'photo.jpg'))} --path orbit --frames 12", "orbit")
    scene = Scene.load("orbit")
    depth = DepthColourMap(scene, scene.shot()).apply(scene.depth[0])
    return draw_panels({"The photo": scene.frames[0], "Its depth": depth, "The orbit's end": scene.frames[-1]})


def draw_reshoot() -> Figure:
    run_ugg4d(f"reconstruct {shlex.quote(str(EXAMPLES / 'walk.mp4'))}", "walk")
    scene, frame = Scene.load("walk"), 20
    image, tracks = scene.frames[frame].copy(), track_moving_grid(scene, scene.shot())
    trails = scene.camera(frame).project(tracks.xyz[frame - 12 : frame + 1, ::6])[0].swapaxes(0, 1)
    cv2.polylines(image, list((16 * trails).astype(np.int32, order="C")), False, (0, 255, 200), 1, cv2.LINE_AA, 4)
    overview = read_frame_source("walk/preview.mp4").frames[frame][:, -320:]
    panels = {
        "A frame, with 3D tracks": image,
        "Its depth": DepthColourMap(scene, scene.shot()).apply(scene.depth[frame]),
        "The cameras": resize_image(
            Viewport.from_centre_crop(overview.shape[1::-1], scene.image_size).crop(overview), scene.image_size
        ),
    }
    renderings = {f"--path orbit --freeze {frame}": -1, "--path fixed": 34, "--remove-moving": frame}
    for index, (flags, shown) in enumerate(renderings.items()):
        run_ugg4d(f"generate walk {flags}", f"views-{index}")
        panels[flags] = Scene.load(f"views-{index}").frames[shown]
    return draw_panels(panels)


def draw_trajectory() -> Figure:
    world, times = build_square(), compute_clip_times(48)
    centres = world.eye + np.column_stack([1.2 * np.sin(6 * times), 0.03 * np.sin(30 * times), 5 * times])
    truth = np.stack([look_at(centre, world.subject) for centre in centres])
    if not Path("stroll.mp4").exists():
        write_mp4(Path("stroll.mp4"), render_frames(world, truth, times, (448, 336), 0.85), FPS, crf=20, preset="fast")
    run_ugg4d("reconstruct stroll.mp4 --camera-height 1.7", "stroll")
    run_ugg4d("export stroll --to tum", "stroll.tum")
    scene = Scene.load("stroll")
    to_world = align_poses(scene.c2w, truth, scale=1)
    path, cloud = to_world.transform_points(np.loadtxt("stroll.tum")[:, 1:4]), fuse_static_cloud(scene, scene.shot())
    lengths = [np.linalg.norm(np.diff(centres, axis=0), axis=1).sum() for centres in (centres, path)]

    figure = Figure((WIDTH_INCHES, 3.5), layout="constrained")
    frame, plan = figure.subplots(1, 2, width_ratios=(3, 5))
    frame.imshow(scene.frames[0])
    frame.set_title("The first frame")
    frame.set_axis_off()
    points = to_world.transform_points(cloud.points)
    order = np.argsort(points[:, 1])
    plan.scatter(*points[order][:, [2, 0]].T, s=1, c=cloud.colours[order] / 255, linewidths=0)
    plan.plot(*centres[:, [2, 0]].T, color="0.2", linewidth=4, label=f"true path, {lengths[0]:.2f} m")
    plan.plot(*path[:, [2, 0]].T, color="tab:orange", label=f"estimate, {lengths[1]:.2f} m")
    plan.set(xlim=(-4, 11), ylim=(-3.2, 3.2), aspect="equal", title="From above, in metres")
    plan.legend(loc="upper left")
    return figure


def draw_score() -> Figure:
    run_ugg4d("evaluate procedural --task depth --clips 'room-*'", "depth-report")
    worst = max(Report.load("depth-report").clips, key=lambda clip: clip.final["absrel"])
    image = np.array(Image.open(Path("depth-report", worst.picture)))
    figure = Figure((image.shape[1] / 100, image.shape[0] / 100))
    figure.figimage(image)
    return figure


GUIDES: dict[str, Callable[[], Figure]] = {
    "scan": draw_scan,
    "match-move": draw_match_move,
    "reshoot": draw_reshoot,
    "animate": draw_animation,
    "trajectory": draw_trajectory,
    "score": draw_score,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guides", nargs="*", metavar="GUIDE", help=f"{', '.join(GUIDES)}; by default all")
    parser.add_argument("--work", type=Path, help="a directory in which results are kept and reused")
    arguments = parser.parse_args()
    if unknown := set(arguments.guides) - GUIDES.keys():
        parser.error(f"there is no guide {unknown.pop()}: choose from {', '.join(GUIDES)}")
    with tempfile.TemporaryDirectory() as temporary:
        (work := arguments.work or Path(temporary)).mkdir(parents=True, exist_ok=True)
        with chdir(work):
            for name in arguments.guides or GUIDES:
                figure_path = EXAMPLES.parent / "docs/guides" / f"{name}.jpg"
                GUIDES[name]().savefig(figure_path, dpi=100, pil_kwargs={"quality": 85, "optimize": True})
                if (size := figure_path.stat().st_size) > MAX_BYTES:
                    sys.exit(f"{figure_path} has {size:,} bytes, which is too many for the repository")


if __name__ == "__main__":
    main()
