"""The viewer's main loop, which synchronises the 3D scene with the controls."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from time import monotonic, sleep
from typing import NoReturn

import numpy as np
import viser

from ugg4d.io.notebook import render_text_html
from ugg4d.io.preview import BACKGROUND, compute_playback_rate
from ugg4d.progress import Progress
from ugg4d.registration.metric_scale import scale_by_length
from ugg4d.runtime.errors import describe_error
from ugg4d.scene import Scene
from ugg4d.viewer.candidates import draw_candidates
from ugg4d.viewer.controls import Controls, format_warning_html
from ugg4d.viewer.drawing import get_camera_pose
from ugg4d.viewer.flow_control import FlowControl
from ugg4d.viewer.framing import Framing
from ugg4d.viewer.path_editor import KeyframePath, PathEditor
from ugg4d.viewer.player import Video
from ugg4d.viewer.results import Result, get_version
from ugg4d.viewer.ruler import Ruler
from ugg4d.viewer.shot_view import ShotView
from ugg4d.viewer.task import CancelledError, Task

_TICK_SECONDS = 1 / 30


class Viewer:
    """Only `tick` draws. Callbacks queue actions for it, so they need no locks, and stale frames are skipped.

    Args:
        directory: The scene's result directory. Derived results are saved as its siblings.
        generate: `Pipeline.generate`, or a function that calls it.
    """

    def __init__(
        self, server: viser.ViserServer, scene: Scene, directory: Path, generate: Callable[..., Scene]
    ) -> None:
        self._server, self._generate, self._flow_control = server, generate, FlowControl(server)
        self._results: dict[str, Result] = {}
        self._action_queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.generation_task, self._rescale_task = Task("Generating"), Task("Saving")
        self._framing = Framing(server)
        self._error_message, self._measuring = "", False
        server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
        server.scene.set_up_direction("-y")
        server.scene.set_background_image(np.full((1, 1, 3), BACKGROUND, np.uint8), format="png")
        server.scene.configure_environment_map(None)
        self._open_result(Result(directory.resolve(), scene, get_version(directory)))
        self.tick()

    def run(self) -> NoReturn:
        while True:
            start = monotonic()
            self.tick()
            sleep(max(0.002, start + _TICK_SECONDS - monotonic()))

    def tick(self) -> None:
        while not self._action_queue.empty():
            with self._report_errors():
                self._action_queue.get()()
        with self._report_errors():
            if self._sync_result():
                self._draw()
            self._framing.update_clients()
        self._update_panel()

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        """Show any exception in the panel, instead of stopping the viewer."""
        try:
            yield
        except Exception as error:
            self._error_message = describe_error(error)

    def _sync_result(self) -> bool:
        """Open the selected result, and reload it if it was overwritten. Return False if its directory is missing."""
        result = self._results[self.controls.result.value]
        version = get_version(result.directory)
        if version is None and result.version is not None:
            self._error_message = f"{result.directory} was moved or removed. It shows again as soon as it is back."
            self._drawn_state: tuple | None = None
            return False
        if version != result.version:
            result.version = version  # Try a corrupt result once, not at every tick.
            self._open_result(Result.load(result.directory))
        elif result is not self._result:
            self.controls.result.value = self._result.directory.name  # Kept if opening fails.
            self._open_result(result)
        return True

    def _open_result(self, result: Result, frame: int | None = None) -> None:
        """Open `result` at `frame`, by default the first of its longest shot."""
        scene, name = result.scene, result.directory.name
        frame = scene.shot()[0] if frame is None else frame
        self._open_shot(result, frame)
        self._watched = result if scene.provenance.generated else result.latest_views
        self._results[name] = result
        controls = self.controls = Controls(self._server.gui, scene, frame, name, list(self._results))
        controls.frame.on_update(self._on_timeline)
        controls.typed_frame.on_update(self._on_typed_frame)
        controls.add_keyframe.on_click(self._on_add_keyframe)
        for button, action in [
            (controls.remove_keyframe, lambda: self.path_editor.remove_last_keyframe()),
            (controls.generate, self.start_generating),
            (controls.cancel, self.generation_task.cancel),
            (controls.replay, self._play_video),
            (controls.save_metric, self.start_rescaling),
        ]:
            button.on_click(lambda _, action=action: self._action_queue.put(action))  # type: ignore[misc]
        self._fps = compute_playback_rate(scene)
        self._last_advance_time, self._frame_remainder, self._drawn_state = monotonic(), 0.0, None
        self._compared_window: int | None = None
        self._server.scene.remove_by_name("/candidates")

    def _open_shot(self, result: Result, frame: int) -> None:
        shot = int(result.scene.frame_shots[frame])
        self.shot_view = ShotView(self._server, result.scene, result.scene.shot(shot), self._seek)
        self._result, self._following = result, False
        self._framing.set_view(self.shot_view.fit_overview)
        self.ruler = Ruler(self._server.scene, self.shot_view)
        path = result.keyframe_paths.setdefault(shot, KeyframePath())
        self.path_editor = PathEditor(self._server.scene, self.shot_view, path)

    def _draw(self) -> None:
        self._show_candidates(self.controls.compared_window)
        self._set_measuring(self.controls.measure.value and self._compared_window is None)
        if self._compared_window is None and self._flow_control.ready:
            self._advance_playback()
            self._show_frame(self.controls.selected_frame)

    def _advance_playback(self) -> None:
        """Advance the timeline by the elapsed time, looping within the shot."""
        now = monotonic()
        elapsed, self._last_advance_time = now - self._last_advance_time, now
        shot, frame = self.shot_view.shot, self.controls.selected_frame
        if self.controls.play.value and frame in shot and self._server.get_clients():
            steps, self._frame_remainder = divmod(self._frame_remainder + elapsed * self._fps, 1)
            self.controls.frame.value = shot[(shot.index(frame) + int(steps)) % len(shot)]

    def _show_frame(self, frame: int) -> None:
        filters, follow = self.controls.filters, self.controls.follow.value
        shows_mesh = self.shot_view.mesh.set_visible(self.controls.mesh.value and filters.shows_static)
        filters = replace(filters, mesh=shows_mesh, trails=self.shot_view.trails.request(self.controls.trails.value))
        if (frame, filters, follow) == self._drawn_state:
            return
        self._drawn_state = (frame, filters, follow)
        if frame not in self.shot_view.shot:
            self._open_shot(self._result, frame)
            filters = replace(filters, mesh=False)
        self.controls.image.image = self.shot_view.show_frame(frame, filters)
        self.controls.frame.label = f"Frame {frame}"
        self.controls.frame_label.content = _format_frame_label(self._result.scene, frame)
        if follow:
            view = self.shot_view.get_camera_view(frame)
            self._framing.set_view(lambda _: view)
        elif self._following:
            self._framing.set_view(self.shot_view.fit_overview)  # Inside a camera, its thumbnail fills the view.
        self._following, self._error_message = follow, ""
        self._flow_control.on_frame_sent()

    def _show_candidates(self, window: int | None) -> None:
        if window == self._compared_window:
            return
        self._compared_window, self._drawn_state = window, None
        self._server.scene.remove_by_name("/candidates")
        self.shot_view.root.visible = window is None
        if window is None:
            self._framing.set_view(self.shot_view.fit_overview)
        else:
            draw_candidates(self._server.scene, self._framing, self._result.scene, window)

    def _set_measuring(self, enabled: bool) -> None:
        if enabled == self._measuring:
            return
        self._measuring = enabled
        if enabled:
            self._server.scene.on_click()(self._on_scene_click)
        else:
            self._server.scene.remove_click_callback()
            self.ruler.clear()

    def _update_panel(self) -> None:
        controls, current_path, busy = self.controls, self.path_editor.path, self.generation_task.running
        controls.error.content = format_warning_html(self._error_message)
        controls.legend.visible = controls.colouring.value == "confidence"
        controls.layer_status.content = render_text_html(self.shot_view.mesh.status or self.shot_view.trails.status)

        controls.distance_label.content = render_text_html(self.ruler.label) if self._measuring else ""
        controls.metres.visible = controls.save_metric.visible = bool(self.ruler.length)
        controls.save_metric.disabled = self._rescale_task.running or not controls.metres.value > 0
        controls.metric_status.content = render_text_html(self._rescale_task.status)

        paths = [path for path in self._result.keyframe_paths.values() if path.poses]
        lines = (f"{path}{'' if path is current_path else ', in another shot'}." for path in paths)
        controls.path_summary.content = render_text_html(*lines) + format_warning_html(self.path_editor.warning)
        controls.add_keyframe.disabled = self._compared_window is not None
        controls.remove_keyframe.disabled = not current_path.poses
        controls.generate.disabled = busy or not current_path.poses
        controls.progress.visible = controls.cancel.visible = busy
        controls.progress.value = self.generation_task.percent
        controls.status.content = render_text_html(self.generation_task.status)
        controls.replay.visible = self._watched is not None and not busy

    def _seek(self, frame: int) -> None:
        self.controls.play.value = False
        self.controls.frame.value = self.controls.typed_frame.value = frame

    def _on_timeline(self, event: viser.GuiEvent) -> None:
        if event.client is not None:
            if self.controls.play.value:
                self._action_queue.put(self._resend_frame)
            self.controls.play.value, self.controls.typed_frame.value = False, self.controls.selected_frame

    def _on_typed_frame(self, event: viser.GuiEvent) -> None:
        if event.client is not None:
            self._action_queue.put(self._seek_typed_frame)

    def _seek_typed_frame(self) -> None:
        self.controls.play.value, self.controls.frame.value = False, self.controls.typed_frame.value
        self.controls.frame.value = self.controls.selected_frame

    def _resend_frame(self) -> None:
        """Force a slider update, as an in-flight playback step may have moved it. viser sends only changes."""
        frame = self.controls.frame.value
        with self._server.atomic():
            self.controls.frame.value = frame + 1
            self.controls.frame.value = frame

    def _on_scene_click(self, event: viser.SceneClickEvent) -> None:
        origin, direction = np.array(event.ray_origin), np.array(event.ray_direction)
        self._action_queue.put(lambda: self.ruler.add_endpoint(origin, direction))

    def _on_add_keyframe(self, event: viser.GuiEvent) -> None:
        if event.client is not None:
            pose, frame = get_camera_pose(event.client.camera), self.shot_view.frame
            self._seek(frame)
            self._action_queue.put(lambda: self.path_editor.add_keyframe(pose, frame))

    def start_generating(self) -> Thread | None:
        if self.generation_task.running or not self.path_editor.path.poses:
            return None
        source, scene, frame = self._result, self._result.scene, self.path_editor.path.start_frame
        c2w = self.path_editor.path.interpolate_poses(scene, self.controls.selected_length)
        is_metric, shot = self.shot_view.units == "metric", self.shot_view.shot
        is_frozen = self.controls.time.visible and self.controls.time.value == "frozen"

        def generate_views(progress: Progress) -> str:
            cameras = {"c2w": c2w, "intrinsics": scene.intrinsics[frame], "metric": is_metric}
            if len(shot) == 1:
                views = self._generate(
                    scene.frames[frame], cameras=cameras, depth=scene.depth[frame], progress=progress
                )
            else:
                del cameras["intrinsics"]
                freeze = shot.index(frame) if is_frozen else None
                views = self._generate(scene.take(shot), cameras=cameras, freeze=freeze, progress=progress)
            with progress.stage("saving"):
                directory = source.save_sibling(views, "views")
                video = Video.from_scene(views, directory.name)
            if self.generation_task.cancelled:  # Saving reports no progress, so nothing could interrupt it.
                shutil.rmtree(directory)
                raise CancelledError
            result = Result.load(directory)
            result.video = video
            self._action_queue.put(lambda: self._add_views(source, result))
            return f"Saved {directory / 'video.mp4'}"

        return self.generation_task.start(generate_views)

    def start_rescaling(self) -> Thread | None:
        source, length, metres = self._result, self.ruler.length, self.controls.metres.value
        if self._rescale_task.running or not length:
            return None
        frame = self.shot_view.frame

        def rescale(_: Progress) -> str:
            scaled = scale_by_length(source.scene, source.scene.frame_shots[frame], length, metres)
            result = Result.load(source.save_sibling(scaled, "metric"))
            self._action_queue.put(lambda: self._open_result(result, frame))
            return f"Saved {result.directory}"

        return self._rescale_task.start(rescale)

    def _add_views(self, source: Result, views: Result) -> None:
        self._results[views.directory.name] = source.latest_views = self._watched = views
        self.controls.result.options, self.controls.result.visible = list(self._results), True
        self._play_video()

    def _play_video(self) -> None:
        if self._watched is not None:
            self.controls.play.value = False
            self._watched.video.play(self._server.gui)


def _format_frame_label(scene: Scene, frame: int) -> str:
    """Return HTML with the same line count for every frame, so that the controls below do not shift."""
    parts = [Path(scene.names[frame]).name] if scene.names else []
    if not scene.trusted.all():
        parts.append("trusted camera" if scene.trusted[frame] else "untrusted camera")
    return (render_text_html if scene.trusted[frame] else format_warning_html)(", ".join(parts)) if parts else ""
