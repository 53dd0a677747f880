"""Speed and accuracy presets."""

from dataclasses import dataclass, replace
from typing import Any

from ugg4d.model.config import InferenceConfig, ModelConfig
from ugg4d.options import LoadOptions


@dataclass(frozen=True)
class Preset:
    max_steps: int = 1000
    history_guidance: bool = True
    prune: bool = False
    fp8: bool = False
    """Applies only to a model that is wide enough to benefit, on a GPU that supports FP8."""

    def apply(self, inference: InferenceConfig) -> InferenceConfig:
        """Return the model's defaults under this preset. The caller's options still take precedence."""
        settings = replace(inference.settings, **self._limit_settings(vars(inference.settings)))
        tasks = {task: self._limit_settings(changes) for task, changes in inference.tasks.items()}
        return replace(inference, settings=settings, tasks=tasks, prune=inference.prune or self.prune)

    def _limit_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        limited = dict(settings)
        if "steps" in limited:
            limited["steps"] = min(limited["steps"], self.max_steps)
        if not self.history_guidance:
            limited["history_guidance"] = 0.0
        return limited


PRESETS = {
    "exact": Preset(),
    "fast": Preset(max_steps=20, prune=True),
    "faster": Preset(max_steps=10, prune=True, fp8=True),
    "fastest": Preset(max_steps=8, history_guidance=False, prune=True, fp8=True),
}


def apply_load_options(config: ModelConfig, options: LoadOptions) -> ModelConfig:
    requested = {
        "size": options.frame_size and tuple(options.frame_size),
        "window": options.window,
        "vae": options.vae and str(options.vae),
        "text_encoder": options.text_encoder and str(options.text_encoder),
    }
    changes: dict[str, Any] = {name: value for name, value in requested.items() if value is not None}
    codec = replace(config.codec, **changes)
    inference = replace(
        PRESETS[options.preset].apply(config.inference),
        flow=options.flow or config.inference.flow,
        sparse_frames=min(config.inference.sparse_frames, codec.window),
    )
    return replace(config, codec=codec, inference=inference)
