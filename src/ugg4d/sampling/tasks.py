"""Task names, which encode the known frames, cameras and depth maps.

A name starts with the known frames: `all`, `ends`, `first`, `some` or `none`. `+cameras` and `+depth` follow if those
are known for every frame, or `+some-cameras` and `+some-depth` for a subset. Video is `all`; text alone is `none`.
"""

from dataclasses import replace

from ugg4d.model.config import InferenceConfig, SamplerSettings
from ugg4d.options import SamplingOptions
from ugg4d.runtime.array_types import Flags
from ugg4d.runtime.errors import UserError


def get_task_name(has_frame: Flags, has_camera: Flags, has_depth: Flags) -> str:
    if has_frame[0] and not has_frame[1:-1].any():
        name = "ends" if has_frame[1:].any() else "first"
    else:
        name = "all" if has_frame.all() else "some" if has_frame.any() else "none"
    for label, known in (("cameras", has_camera), ("depth", has_depth)):
        if known.any():
            name += f"+{label}" if known.all() else f"+some-{label}"
    return name


def resolve_settings(config: InferenceConfig, task: str, options: SamplingOptions, has_prompt: bool) -> SamplerSettings:
    """Return the model's settings for `task`, overridden by the `options` that are set."""
    if task == "none" and not has_prompt:
        raise UserError("there is nothing to start from: give a frame, cameras, depth or a prompt")
    if options.text_guidance and not has_prompt:
        raise UserError(f"text guidance needs a prompt: give --prompt, or omit --text-guidance {options.text_guidance}")
    settings = config.get_settings(task)
    overrides = {name: value for name in vars(settings) if (value := getattr(options, name)) is not None}
    settings = replace(settings, **overrides)
    if settings.samples > 1 and options.steps is None:
        settings = replace(settings, steps=max(settings.steps, config.search_steps))
    return replace(settings, history_guidance=0.0) if task == "none" else settings
