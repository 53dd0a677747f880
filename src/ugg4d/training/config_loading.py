"""Build a training config from a preset or a TOML recipe, and command-line flags."""

import os
import tomllib
from dataclasses import replace
from pathlib import Path

from ugg4d.data.layout import PROCEDURAL
from ugg4d.runtime.errors import UserError
from ugg4d.training.config import TrainConfig
from ugg4d.training.config_overrides import Table, apply_overrides
from ugg4d.training.detail.config import DetailTrainConfig
from ugg4d.training.initialisation import MODEL_NAMES, select_base_preset
from ugg4d.training.motion.config import MotionTrainConfig
from ugg4d.training.run_directory import RunConfig

PRESETS = ("tiny", "nano", "paper", "finetune", "detail", "more-detail", "gpu-detail", "motion", "more-motion")


def load_recipe(recipe: str | Path, flags: Table | None = None) -> RunConfig:
    """Load `recipe` and override it with `flags`.

    Paths in a file are relative to that file, and paths in `flags` to the working directory.
    """
    preset, layers = str(recipe), [(flags or {}, Path())]
    if preset not in PRESETS:
        table = _read_toml(Path(recipe))
        preset = table.pop("preset", None)
        if preset not in PRESETS:
            raise UserError(f'{recipe} must start with preset = "NAME", one of {", ".join(PRESETS)}')
        layers.insert(0, (table, Path(recipe).parent))
    if preset in ("motion", "more-motion"):
        return _apply_layers(MotionTrainConfig(), [preset], layers)
    if preset in ("detail", "more-detail", "gpu-detail"):
        detail_config = _apply_layers(DetailTrainConfig(), [preset], layers)
        if not detail_config.stills:
            raise UserError(f"{recipe} has no training images: add at least one [[stills]] table")
        return detail_config
    config = _apply_layers(TrainConfig(), [preset], layers)
    if not config.data:
        raise UserError(f"{recipe} needs data to train on: pass --data DIRECTORY, or add a [[data]] table")
    if preset == "finetune":
        # Fine-tuning keeps the objective and clip lengths of the model's base preset.
        return _apply_layers(TrainConfig(), [select_base_preset(config.model), preset], layers)
    return config


def _apply_layers[Config: (TrainConfig, DetailTrainConfig, MotionTrainConfig)](
    config: Config, presets: list[str], layers: list[tuple[Table, Path]]
) -> Config:
    for preset in presets:
        config = apply_overrides(config, _read_toml(Path(__file__).parent / "presets" / f"{preset}.toml"))
    for table, directory in layers:
        config = _resolve_paths(apply_overrides(config, table), directory)
    return config


def _read_toml(path: Path) -> Table:
    if not path.is_file():
        raise UserError(f"{path} is neither a config file nor a preset ({', '.join(PRESETS)})")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def _resolve_paths[Config: (TrainConfig, DetailTrainConfig, MotionTrainConfig)](
    config: Config, directory: Path
) -> Config:
    def resolve(path: str) -> str:
        return os.path.abspath(directory / Path(path).expanduser())  # noqa: PTH100 (does not resolve symlinks)

    # A model that is not an existing path may be a hub repository ID.
    is_path = config.model not in MODEL_NAMES and Path(resolve(config.model)).exists()
    cache = config.runtime.cache
    changes: Table = {"runtime": replace(config.runtime, cache=cache and resolve(cache))}
    if data := getattr(config, "data", ()):
        changes["data"] = tuple(s if s.path == PROCEDURAL else replace(s, path=resolve(s.path)) for s in data)
    return replace(config, model=resolve(config.model) if is_path else config.model, **changes)
