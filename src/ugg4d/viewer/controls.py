"""The viewer's control panel."""

import html
from typing import Any, get_args

import numpy as np
import viser

from ugg4d.generation.scene_path import is_video
from ugg4d.io.notebook import render_caption_html, render_text_html
from ugg4d.scene import Scene
from ugg4d.viewer.drawing import colour_by_confidence
from ugg4d.viewer.shot_view import Colouring, Filters, Layers

_POINT_SIZE = 0.0045
_GREEN, _YELLOW, _RED = "#69db7c", "#ffd43b", "#ff8787"
_HIDE_NEXT_NUMBER_BOX = (
    "<style id=timeline>div:has(> #timeline) + * .mantine-NumberInput-root { display: none }</style>"
)
"""Playback sets the timeline's value, which would overwrite a number as it is typed into the slider's own box."""


class Controls:
    def __init__(self, gui: viser.GuiApi, scene: Scene, frame: int, name: str, names: list[str]) -> None:
        gui.reset()
        gui.set_panel_label("ugg4d")
        gui.main_panel.dock_right()
        self._last_frame = len(scene) - 1
        # Any, since mypy cannot see the setter of these controls' values.
        self.result: Any = gui.add_dropdown("Result", names, initial_value=name, visible=len(names) > 1)
        self.error = gui.add_html("")
        gui.add_html(_format_verdict_html(scene))
        self.image = gui.add_image(np.zeros((3, 8, 3), np.uint8), format="jpeg")
        is_animated, has_time = len(scene) > 1, is_video(scene)
        gui.add_html(_HIDE_NEXT_NUMBER_BOX, visible=is_animated)
        self.frame: Any = gui.add_slider("Frame", 0, max(self._last_frame, 1), 1, frame, visible=is_animated)
        self.frame_label = gui.add_html("")
        self.typed_frame: Any = gui.add_number("Go to frame", frame, step=1, visible=is_animated)
        self.play: Any = gui.add_checkbox("Play", is_animated, visible=is_animated)
        self.follow = gui.add_checkbox("Follow camera", False)

        # Tabs keep the panel short enough for the progress bar below them to be in view.
        tabs = gui.add_tab_group()
        with tabs.add_tab("Points"):
            self.layers = gui.add_dropdown("Show", get_args(Layers))
            self.colouring = gui.add_dropdown("Colour", get_args(Colouring))
            self.legend = gui.add_html(_format_legend_html(), visible=False)
            self.min_confidence = gui.add_slider("Min confidence", 0.0, 1.0, 0.01, 0.0)
            self.point_size = gui.add_slider("Size", 0.2, 5.0, 0.1, 1.0)
            self.cameras = gui.add_checkbox("Cameras", True)
            self.mesh = gui.add_checkbox("Mesh", False, hint="Replaces the static points.")
            self.trails = gui.add_checkbox("Trails", False, hint="Of points on moving objects.", visible=has_time)
            self.layer_status = gui.add_html("")
            gui.add_html(render_text_html("Drag to orbit, right-drag to pan, scroll to zoom."))

        with tabs.add_tab("Scale"):
            self.measure = gui.add_checkbox("Measure", False, hint="Click two points of the cloud.")
            self.distance_label = gui.add_html("")
            self.metres = gui.add_number("True metres", 0.0, min=0.0, step=0.0001, visible=False)
            self.save_metric = gui.add_button("Save metric result", visible=False)

        with tabs.add_tab("New views"):
            self.add_keyframe = gui.add_button("Add keyframe", hint="At the current viewpoint.")
            self.remove_keyframe = gui.add_button("Remove last keyframe", disabled=True)
            self.path_summary = gui.add_html("")
            hint = "Play the whole shot along the path, or hold the frame in which the path starts."
            self.time = gui.add_dropdown("Time", ("running", "frozen"), hint=hint, visible=has_time)
            length = min(len(scene.shot()), 1000) if has_time else 50
            self.length = gui.add_number("Length", max(length, 2), min=2, max=1000, step=1, hint="Frames to generate.")
            self.generate = gui.add_button("Generate", disabled=True)

        windows = [str(window) for window in sorted({candidate.window for candidate in scene.candidates})]
        self._has_candidates = bool(windows)
        if windows:
            with tabs.add_tab("Candidates"):
                self.compare = gui.add_checkbox("Side by side", False)
                self.window = gui.add_dropdown("Window", windows, visible=len(windows) > 1)
                gui.add_html(render_text_html("The scores are errors, so lower is better."))

        self.metric_status = gui.add_html("")
        self.progress: Any = gui.add_progress_bar(0.0, animated=True, visible=False)
        self.status = gui.add_html("")
        self.cancel = gui.add_button("Cancel", visible=False)
        self.replay = gui.add_button("Watch again", visible=False)

    @property
    def selected_frame(self) -> int:
        return min(_get_clamped_value(self.frame), self._last_frame)

    @property
    def selected_length(self) -> int:
        return _get_clamped_value(self.length)

    @property
    def filters(self) -> Filters:
        cameras = self.cameras.value and not self.follow.value
        size = _get_clamped_value(self.point_size) * _POINT_SIZE
        return Filters(self.layers.value, self.colouring.value, _get_clamped_value(self.min_confidence), size, cameras)

    @property
    def compared_window(self) -> int | None:
        return int(self.window.value) if self._has_candidates and self.compare.value else None


def format_warning_html(text: str) -> str:
    return f'<div style="color: {_YELLOW}">{render_text_html(text)}</div>' if text else ""


def _get_clamped_value(control: Any) -> Any:
    """Clamp a control's value to its limits, which the client does not enforce for typed input."""
    return type(control.value)(min(max(control.value, control.min), control.max))


def _format_legend_html() -> str:
    stops = ", ".join(f"#{bytes(colour).hex()}" for colour in colour_by_confidence(np.linspace(0, 1, 9)))
    bar = f'<span style="flex: 1; height: 0.7em; background: linear-gradient(to right, {stops})"></span>'
    style = "display: flex; align-items: center; gap: 0.5em; margin: 0 0.9em 0.6em; font-size: 0.8em"
    return f'<div style="{style}">Confidence 0 {bar} 1</div>'


def _format_verdict_html(scene: Scene) -> str:
    """Return a one-line summary that expands to the caption and the findings."""
    colour = {"good": _GREEN, "doubtful": _YELLOW, "failed": _RED}.get(scene.verdict or "", "inherit")
    parts = [f"Verdict: {scene.verdict or 'not checked'}"]
    if count := len(scene.findings):
        parts.append(f"{count} finding{'s' * (count > 1)}")
    if count := int((~scene.trusted).sum()):
        parts.append(f"{count} untrusted camera{'s' * (count > 1)} in red")
    style = f"margin: 0.2em 0.8em 0.6em; font-size: 0.9em; font-weight: 600; cursor: pointer; color: {colour}"
    summary = f'<summary style="{style}">{html.escape(", ".join(parts))}</summary>'
    return f"<details{' open' * (scene.verdict == 'failed')}>{summary}{render_caption_html(scene)}</details>"
