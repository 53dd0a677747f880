"""The `generate` job for a video or a result: render a solved scene again, from other cameras."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import cv2
import numpy as np

from ugg4d.findings import Finding
from ugg4d.generation.frames import collect_frames
from ugg4d.generation.job import DEFAULT_FPS
from ugg4d.generation.reproject import sample_along_path
from ugg4d.generation.scene_path import ScenePath, is_video, plan_scene_path, split_at_cuts
from ugg4d.generation.scene_sources import SceneSources
from ugg4d.geometry.viewport import Viewport, resize_image
from ugg4d.imaging.masks import resize_mask
from ugg4d.io.cameras import read_cameras
from ugg4d.io.media.mp4 import compute_frame_rate
from ugg4d.options import GenerateOptions, GeometryOptions, coerce_type
from ugg4d.progress import Progress
from ugg4d.render.plates import Plates
from ugg4d.render.renderer import RenderedFrame, Renderer
from ugg4d.runtime.array_types import Mask, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.scene import Scene
from ugg4d.scene_data import SceneData

_PLATE_SECONDS = 1.0
"""The longest source time between two plates, so that they follow changes of lighting."""
_PLATE_SPACING = 0.2
"""In radians or scene depths."""
_OVERLAY_SAMPLES = 16


def generate_from_scene(
    solve: Callable[[], SceneData],
    move: str | None,
    cameras: Any,
    frame_count: int | None,
    image_inputs: dict[str, Any],
    options: GenerateOptions,
    geometry_options: GeometryOptions,
    progress: Progress,
) -> Scene:
    """Check the arguments, call `solve`, and render its scene. Each of `image_inputs` must be None."""
    image_inputs = image_inputs | {
        "scene_depth": options.scene_depth,
        "no-reproject": options.reproject is False or None,
    }
    if name := next((name for name, value in image_inputs.items() if value is not None), None):
        name = "a last image" if name == "last" else f"--{name.replace('_', '-')}"
        raise UserError(f"{name} applies to generating from an image, not from a video, several photos or a result")
    frame_count = coerce_type("frames", frame_count, int | None)
    camera_records = None if cameras is None else read_cameras(cameras)
    scene = solve()
    path = plan_scene_path(scene, move, camera_records, frame_count, options, geometry_options)
    return _render_scene(scene, path, options, progress, move)


def _render_scene(
    scene: SceneData, path: ScenePath, options: GenerateOptions, progress: Progress, move: str | None
) -> Scene:
    is_source_video = is_video(scene)
    overlay = _find_overlay(scene) if is_source_video else None
    runs = split_at_cuts(scene, path)
    renderers = [_build_renderer(scene, path.take(frames), options, overlay) for frames in runs]
    starts, instants = [int(frames[0]) for frames in runs], path.instants

    def render(frame: int, size: Size) -> RenderedFrame:
        run = int(np.searchsorted(starts, frame, "right")) - 1
        rendered = renderers[run].render_frame(frame - starts[run], size)
        if overlay is not None and overlay.any():
            _paste_overlay(rendered.image, scene.frames[instants[frame]], overlay)
        return rendered

    frames, maps, fixed_depth = collect_frames(len(path.c2w), path.size, render, progress)
    shots = scene.frame_shots[instants]
    shot_order = list(dict.fromkeys(shots.tolist()))
    keeps_timing = is_source_video and len(frames) == len(scene) and options.fps is None
    fps = options.fps or (compute_frame_rate(scene.timestamps) if is_source_video else DEFAULT_FPS)
    settings = asdict(options) | {"path": move, "reproject": True}
    return Scene(
        frames,
        path.c2w,
        path.intrinsics,
        maps,
        scene.timestamps if keeps_timing else np.arange(len(frames)) / fps,
        replace(scene.provenance, settings=settings, generated=True, seconds=dict(progress.seconds)),
        scene.units,
        frame_shots=shots,
        findings=_report_source_problems(scene, path),
        up=tuple(scene.up[shot] for shot in shot_order),
        ground=tuple(scene.ground[shot] for shot in shot_order),
        fixed_depth=fixed_depth,
        scale_borrowed=scene.scale_borrowed[instants],
        audio=scene.audio if keeps_timing else None,
    )


def _build_renderer(scene: SceneData, path: ScenePath, options: GenerateOptions, overlay: Mask | None) -> Renderer:
    sources, cameras = SceneSources(scene, path, options.remove_moving, overlay), path.cameras
    times = scene.timestamps[path.instants] / _PLATE_SECONDS
    plate_frames = sample_along_path(path.c2w, sources.scene_depth, _PLATE_SPACING, np.abs(np.diff(times)))
    return Renderer(sources, cameras, Plates(sources, cameras, plate_frames, sources.scene_depth))


def _find_overlay(scene: SceneData) -> Mask | None:
    """Return the pixels that are masked throughout, such as black bars or a logo; None if nothing is ever masked."""
    if scene.masks is None:
        return None
    masks = [scene.masks[frame] for frame in sample_uniform_frames(range(len(scene)), _OVERLAY_SAMPLES)]
    return np.all([resize_mask(~mask, masks[0].shape[::-1]) for mask in masks], axis=0)


def _paste_overlay(image: np.ndarray, source: np.ndarray, overlay: Mask) -> None:
    """Copy the `overlay` pixels of `source` into `image`, in place: they are fixed to the camera."""
    size = image.shape[1], image.shape[0]
    viewport = Viewport.from_centre_crop((source.shape[1], source.shape[0]), size)
    mask = resize_mask(viewport.crop(overlay), size).view(np.uint8)
    cv2.copyTo(resize_image(viewport.crop(source), size), mask, image)


def _report_source_problems(scene: SceneData, path: ScenePath) -> tuple[Finding, ...]:
    untrusted = np.flatnonzero(~scene.trusted[path.instants] & path.has_time)
    if not len(untrusted) and scene.verdict not in ("doubtful", "failed"):
        return ()
    message = f"the source's verdict is {scene.verdict}, so views may jump or bend: reconstruct it to see its findings"
    return (Finding("source-doubtful", message, tuple(untrusted.tolist())),)
