import pytest

from ugg4d.data.procedural import procedural_clip


@pytest.fixture(scope="session")
def long_orbit():
    """Long enough to have frames between its keyframes."""
    return procedural_clip(4, frames=21, size=(320, 240), camera="orbit", amount=0.28, moving=0)


@pytest.fixture(scope="session")
def orbit():
    return procedural_clip(4, frames=6, size=(320, 240), camera="orbit", amount=0.28, moving=0)
