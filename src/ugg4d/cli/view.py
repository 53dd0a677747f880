"""`ugg4d view`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from ugg4d.cli.console import ModelFlags
from ugg4d.options import SamplingOptions

if TYPE_CHECKING:
    from ugg4d.scene import Scene


@dataclass(frozen=True)
class Command:
    """Open a result in the browser. Ctrl-C stops."""

    result: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A result directory, from `reconstruct` or `generate`."""
    port: int = 8080
    """If it is in use, the next free port is used."""
    host: str = "127.0.0.1"
    """The address to listen on. Anyone who can reach a non-loopback address can see the frames."""
    browser: bool = True
    """Open the page in the default browser."""
    steps: int | None = None
    """Denoising steps for new views."""
    seed: int = 0
    """The same seed gives the same new views."""
    loading: ModelFlags = field(default_factory=ModelFlags)
    """The model that generates new views along keyframes. It is loaded on first use."""

    def run(self) -> None:
        from ugg4d.scene import Scene
        from ugg4d.viewer.app import Viewer
        from ugg4d.viewer.server import get_url, open_browser, start_server

        scene, generate = Scene.load(self.result), self._make_generate_function()
        server = start_server(self.host, self.port)
        with suppress(KeyboardInterrupt):
            viewer = Viewer(server, scene, self.result, generate)
            print(f"Showing {self.result} at {get_url(server)} (Ctrl-C stops)", flush=True)
            if self.browser:
                open_browser(server)
            viewer.run()
        server.stop()

    def _make_generate_function(self) -> Callable[..., "Scene"]:
        sampling: dict[str, Any] = {"steps": self.steps, "seed": self.seed}
        SamplingOptions(**sampling)  # Validate now, not at the first click.
        pipeline = cache(self.loading.start_loading)
        return lambda image, **inputs: pipeline().generate(image, **inputs, **sampling)
