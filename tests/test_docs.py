"""The manual's examples run, and its links resolve.

Every ```python block runs, and every `ugg4d` line of a ```bash block, in the order of their page. Examples that need
the release, a cluster or a long time are fenced as ```py or ```sh, and are at most parsed.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.io.sample_files import write_video
from ugg4d.cli.main import COMMANDS, main
from ugg4d.data import write_clip
from ugg4d.data.procedural import procedural_clip
from ugg4d.matching.raft import WEIGHTS
from ugg4d.model import loading
from ugg4d.model.image_encoder import DINO_SMALL
from ugg4d.model.release import REPOSITORY, WAN
from ugg4d.options import EvaluateOptions, LoadOptions

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def find_examples(page):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    return [(language, code) for language, code in blocks if language in ("python", "bash")]


def parse_commands(code):
    lines = re.findall(r"^ugg4d (.*)", code.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def read_prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def example_files(nano, tmp_path_factory):
    """Small versions of the files that the examples name."""
    directory = tmp_path_factory.mktemp("files")
    walk = procedural_clip(4, frames=4, size=(160, 120), camera="orbit", moving=0)
    write_video(directory / "walk.mp4", walk.rgb, crf="12")
    (directory / "photos").mkdir()
    photos = {"photo": 0, "first": 0, "last": -1, "photos/a": 0, "photos/b": 1, "photos/c": 2}
    for name, frame in photos.items():
        PIL.Image.fromarray(walk.rgb[frame]).save(directory / f"{name}.jpg", quality=95)
    (directory / "examples").mkdir()
    for name in ("walk.mp4", "photo.jpg"):
        shutil.copy(directory / name, directory / "examples")
    np.savez(directory / "cameras.npz", c2w=walk.c2w, intrinsics=walk.intrinsics, image_size=(160, 120))
    np.save(directory / "depth.npy", walk.depth)
    for name, frames in (("a", [0, 1, 2]), ("b", [3, 2, 1])):
        write_clip(directory / "clips" / name, walk.as_clip(name).take(frames))
    nano.reconstruct(directory / "walk.mp4").save(directory / "out")
    return directory


@pytest.fixture
def working_directory(example_files, nano, tmp_path, monkeypatch):
    """A copy of `example_files`, with nano preloaded and a viewer that exits immediately."""
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "work"))
    load, loaded = loading.load_model, {("nano", LoadOptions()): nano.model}
    monkeypatch.setattr(loading, "load_model", lambda *request: loaded.get(request) or load(*request))
    monkeypatch.setattr("ugg4d.viewer.server.open_browser", lambda server: None)
    monkeypatch.setattr("ugg4d.viewer.app.Viewer.run", lambda viewer: None)


@pytest.mark.parametrize("page", [page for page in PAGES if find_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, working_directory):
    variables = {}
    for language, code in find_examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), variables)
            continue
        for command in parse_commands(code):
            assert main(command) == 0, command


def test_unexecuted_commands_have_valid_flags(monkeypatch):
    for name in COMMANDS:
        monkeypatch.setattr(f"ugg4d.cli.{name}.Command.run", lambda command: None)
    for page in PAGES:
        for language, code in BLOCK.findall(page.read_text("utf-8")):
            for command in parse_commands(code) if language == "sh" else ():
                assert main(command) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in find_anchors(target), link


def test_downloaded_weights_have_documented_source_and_licence():
    section = (ROOT / "docs/models.md").read_text("utf-8").split("## Sources and licences")[1]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    for source in (DINO_SMALL, REPOSITORY, WAN, WEIGHTS.name, EvaluateOptions.marigold):
        assert any(source in name + origin and licence.strip() for name, origin, licence, _ in rows), source
    assert "non-commercial" in section
