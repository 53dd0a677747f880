import shutil

import numpy as np
import pytest

from ugg4d.data import open_dataset, write_clip
from ugg4d.data.procedural import procedural_clip


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Two clips: `moving`, whose camera translates, and `pan`, whose camera only rotates."""
    directory = tmp_path_factory.mktemp("clips")
    write_clip(directory / "moving", procedural_clip(0, frames=4, camera="truck", amount=0.2, moving=0))
    write_clip(directory / "pan", procedural_clip(1, frames=3, camera="pan", size=(112, 56), moving=0))
    return directory


@pytest.fixture
def exact_predictions(clips, tmp_path):
    """Saved predictions that equal the ground truth scaled by 3."""
    for clip in open_dataset(clips):
        directory = tmp_path / "truth" / clip.name
        shutil.copytree(clips / clip.name / "rgb", directory / "frames")
        np.save(directory / "depth.npy", 3 * np.asarray(clip.depth))
        c2w = clip.c2w.copy()
        c2w[:, :3, 3] *= 3
        np.savez(directory / "cameras.npz", c2w=c2w)
    return tmp_path / "truth"


@pytest.fixture
def skip_figures(monkeypatch):
    """Skip rendering figures, which takes most of the time of these small evaluations."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())
