"""Playback of a generated video in a modal dialog."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import viser

from ugg4d.geometry.viewport import limit_size, resize_image
from ugg4d.io.media.mp4 import compute_frame_rate, write_mp4
from ugg4d.io.notebook import render_text_html, render_video_html
from ugg4d.scene import Scene

_MAX_PIXELS = 1280 * 720
"""The video is embedded in the HTML, so larger frames are downsampled."""
_WIDE_DIALOG_STYLE = "<style>.mantine-Modal-content { flex-basis: 90vw !important }</style>"


@dataclass(frozen=True)
class Video:
    title: str
    html: str

    @staticmethod
    def from_scene(scene: Scene, title: str) -> "Video":
        size = limit_size(scene.image_size, _MAX_PIXELS)
        images = (resize_image(image, size) for image in scene.frames.get_reduced(size))
        with TemporaryDirectory() as directory:
            path = Path(directory) / "video.mp4"
            write_mp4(path, images, compute_frame_rate(scene.timestamps), crf=20, preset="veryfast")
            video = render_video_html(path, "display: block; width: 100%; max-height: 65vh")
        return Video(title, _WIDE_DIALOG_STYLE + video + render_text_html(*scene.warnings))

    def play(self, gui: viser.GuiApi) -> None:
        with gui.add_modal(self.title) as dialog:
            gui.add_html(self.html)
            button = gui.add_button("Close")
        command = gui.add_command("Close the video", hotkey="escape")

        def close_dialog(_: object) -> None:
            command.remove()
            dialog.close()

        button.on_click(close_dialog)
        command.on_trigger(close_dialog)
