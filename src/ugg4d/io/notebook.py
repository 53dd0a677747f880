"""HTML display of a scene in a notebook: an embedded preview video and a caption."""

import base64
import html
import math
import tempfile
from pathlib import Path

from ugg4d.io.preview import write_preview
from ugg4d.scene_data import SceneData

_MAX_FRAMES = 150
"""Longer clips are subsampled, to limit the notebook's size."""


def render_scene_html(scene: SceneData) -> str:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "preview.mp4"
        write_preview(path, scene, {}, step=math.ceil(len(scene) / _MAX_FRAMES))
        video = render_video_html(path, "max-width: 100%")
    return f"<div>{video}{render_caption_html(scene)}</div>"


def render_video_html(path: Path, style: str) -> str:
    source = f"data:video/mp4;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return f'<video src="{source}" style="{style}" autoplay controls loop muted playsinline></video>'


def render_caption_html(scene: SceneData) -> str:
    """Render the scene's summary, verdict and findings."""
    messages = (f"{finding.code}: {finding.message}" for finding in scene.findings)
    return render_text_html(scene.summary, *messages)


def render_text_html(*paragraphs: str) -> str:
    style = "margin: 0.3em 0.9em 0.6em; font-size: 0.8em; overflow-wrap: anywhere"
    return "".join(f'<p style="{style}">{html.escape(text)}</p>' for text in paragraphs)
