import base64
import io
import re

import av

from tests.wall_scene import make_wall_scene
from ugg4d.findings import Finding
from ugg4d.io import notebook
from ugg4d.scene_data import Provenance


def test_scene_html_has_subsampled_video_and_escaped_text(monkeypatch):
    monkeypatch.setattr(notebook, "_MAX_FRAMES", 4)
    page = make_wall_scene(
        8, provenance=Provenance("<b>", "abc", 0), findings=(Finding("a", "<script>"),)
    )._repr_html_()
    video = base64.b64decode(re.search('base64,([^"]*)', page)[1])
    assert len(list(av.open(io.BytesIO(video)).decode(video=0))) == 4
    assert "8 frames of 128 x 96" in page
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


def test_printed_scene_has_one_line_and_one_more_for_each_finding():
    scene = make_wall_scene(8, verdict="doubtful", findings=(Finding("blur", "the frames are blurred"),))
    summary = f"8 frames of 128 x 96, {scene.units} units, by {scene.provenance.model}; verdict doubtful"
    assert str(scene) == f"{summary}\n  note: the frames are blurred [blur]"
    assert repr(scene) == f"<Scene: {summary}; findings: blur>"
