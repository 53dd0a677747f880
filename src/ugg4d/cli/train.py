"""`ugg4d train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro


@dataclass(frozen=True)
class Command:
    """Train or fine-tune a model. Repeat the command to resume. Under torchrun it is sharded."""

    recipe: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="PRESET|CONFIG")]
    """tiny, nano, paper, finetune, detail, more-detail, gpu-detail, motion, more-motion, or a TOML file.
    Flags override its settings."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"], metavar="DIR")]
    """The run directory, which is then a valid --model."""
    model: str | None = None
    """The weights to start from: nano, release, wan, or the path of a model."""
    data: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="DIR...")] = None
    """Datasets, weighted equally: directories, or `procedural`."""
    steps: int | None = None
    """The total number of training steps."""
    batch: int | None = None
    """Clips per step, over all processes."""
    lora: Annotated[int | None, tyro.conf.arg(metavar="RANK")] = None
    """Train only LoRA adapters of this rank. They are merged into the model that is written."""
    freeze: tuple[Literal["rgb", "ray", "depth"], ...] | None = None
    """Experts whose weights are not trained."""
    seed: int | None = None
    """The same seed gives the same run."""
    device: str | None = None
    """cpu, cuda, cuda:1. By default a CUDA GPU if there is one, else the CPU."""

    def run(self) -> None:
        from ugg4d.training.config_loading import load_recipe
        from ugg4d.training.run import train

        flags: dict[str, Any] = {
            "model": self.model,
            "data": None if self.data is None else [{"path": path} for path in self.data],
            "steps": self.steps,
            "batch": self.batch,
            "lora": self.lora,
            "freeze": None if self.freeze is None else list(self.freeze),
            "seed": self.seed,
        }
        overrides = {name: value for name, value in flags.items() if value is not None}
        train(load_recipe(self.recipe, overrides), self.output, self.device)
