"""The initial model of a run: pretrained, Wan's weights copied into every expert, or randomly initialised."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ugg4d.model import model_directory
from ugg4d.model.config import ModelConfig, TransformerConfig
from ugg4d.model.dino import Dino
from ugg4d.model.guide_features import compute_guide_features
from ugg4d.model.model_directory import NANO_DIRECTORY
from ugg4d.model.patch_codec import PATCH_SIZE
from ugg4d.model.release import WAN
from ugg4d.model.torch_loading import open_model
from ugg4d.model.transformer import Transformer
from ugg4d.model.wan_initialisation import read_wan_config, read_wan_weights
from ugg4d.model.weights import Weights
from ugg4d.training.config import SCRATCH, TrainConfig

MODEL_NAMES = (SCRATCH, "wan", "nano", "release")

_GATE_ROWS = [2, 5]
"""The rows of the residual gates in a block's modulation table."""


@dataclass(frozen=True)
class InitialModel:
    config: ModelConfig
    """The config of the run's output model."""
    weights: Weights
    fingerprint: str = ""
    detail: dict[str, np.ndarray] = field(default_factory=dict)
    """The detail decoder's weights, which are copied to the output unchanged."""


def load_initial_model(config: TrainConfig) -> InitialModel:
    if config.model == SCRATCH:
        model = _build_scratch_config(config)
        initial = InitialModel(model, initialise_weights(model.transformer, config.seed))
    elif source := _find_wan_source(config.model):
        initial = InitialModel(_clear_trained_tasks(read_wan_config(source)), read_wan_weights(source, config.seed))
    else:
        model, weights, path = open_model(config.model)
        detail = model_directory.read_detail_weights(model, path)
        initial = InitialModel(model, weights, model_directory.compute_fingerprint(path), detail)
    return replace(initial, config=_build_output_config(initial.config, config))


def is_untrained(model: str) -> bool:
    """Return whether `model` has had no training on geometry."""
    return model == SCRATCH or bool(_find_wan_source(model))


def select_base_preset(model: str) -> str:
    """Return the preset whose objective matches the model's prediction target: clean latent or velocity."""
    if model == "release" or _find_wan_source(model):
        return "paper"
    return "nano" if model == SCRATCH or open_model(model)[0].transformer.predicts == "clean" else "paper"


def initialise_weights(config: TransformerConfig, seed: int) -> Weights:
    """Initialise every block to the identity with its gates at 1, and every output head to 0."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        transformer = Transformer(config).requires_grad_(False)
    for name, parameter in transformer.named_parameters():
        if name.split(".")[-2] in ("out", "down", "linear", "time_projection"):
            nn.init.zeros_(parameter)
        elif name.startswith("blocks.") and name.endswith(".modulation"):
            parameter[_GATE_ROWS] = 1
        yield name, parameter


def _find_wan_source(model: str) -> str | None:
    if model == "wan":
        return WAN
    return model if model == WAN or Path(model, "transformer/config.json").is_file() else None


def _build_scratch_config(config: TrainConfig) -> ModelConfig:
    nano, sizes = model_directory.read_config(NANO_DIRECTORY), dict(vars(config.architecture))
    encoder = sizes.pop("guide_encoder")
    dino = Dino(encoder, torch.device("cpu")) if encoder else None
    dummy_input = torch.zeros(1, 1, 3, PATCH_SIZE, PATCH_SIZE), torch.tensor([[False]])
    feature_count = compute_guide_features(*dummy_input, None, dino).shape[-1]
    transformer = replace(nano.transformer, guide_features=feature_count, **sizes)
    codec = replace(nano.codec, window=max(2, *config.frames), guide_encoder=encoder, detail=None)
    return replace(_clear_trained_tasks(nano), transformer=transformer, codec=codec)


def _clear_trained_tasks(model: ModelConfig) -> ModelConfig:
    return replace(model, inference=replace(model.inference, trained_tasks=()))


def _build_output_config(model: ModelConfig, config: TrainConfig) -> ModelConfig:
    patterns = [name for name, weight in config.objective.patterns.items() if weight]
    tasks = tuple(dict.fromkeys([*model.inference.trained_tasks, *patterns]))
    codec = replace(model.codec, size=config.size or model.codec.size)
    return replace(model, name="custom", codec=codec, inference=replace(model.inference, trained_tasks=tasks))
