from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

from ugg4d.io.atomic import check_destination
from ugg4d.options import EvaluateOptions, GenerateOptions, InputOptions, LoadOptions, ReconstructOptions
from ugg4d.runtime.errors import UserError


@pytest.mark.parametrize("option_class", [LoadOptions, InputOptions, GenerateOptions, EvaluateOptions])
@pytest.mark.parametrize("invalid_value", [object(), np.full((2, 2), 1.5), 1j], ids=["object", "array", "complex"])
def test_every_option_rejects_invalid_type_by_name(option_class, invalid_value):
    required = {"task": "pose"} if option_class is EvaluateOptions else {}
    for field in fields(option_class):
        with pytest.raises(UserError, match=f"^{field.name} must be [^\n]*$"):
            option_class(**required | {field.name: invalid_value})


@pytest.mark.parametrize(
    ("option_class", "name", "value", "expected"),
    [
        (ReconstructOptions, "samples", 2.5, "a whole number, not 2.5"),
        (ReconstructOptions, "samples", "2", "a whole number"),
        (ReconstructOptions, "samples", True, "a whole number"),
        (ReconstructOptions, "steps", np.inf, "a whole number"),
        (ReconstructOptions, "seed", None, "a whole number"),
        (ReconstructOptions, "refine", "no", "True or False"),
        (ReconstructOptions, "verifier", "papre", "one of robust, paper"),
        (InputOptions, "fps", "5", "a number"),
        (LoadOptions, "frame_size", (1, 2, 3), "2 values, each a whole number"),
    ],
)
def test_type_error_names_expected_type(option_class, name, value, expected):
    with pytest.raises(UserError, match=f"{name} must be {expected}"):
        option_class(**{name: value})


def test_equivalent_values_are_coerced_to_builtin_types():
    options = LoadOptions(device=torch.device("cpu"), vae=Path("a"), frame_size=np.array([64, 48]), window=9.0)
    assert repr(options) == repr(LoadOptions(device="cpu", vae="a", frame_size=(64, 48), window=9))
    options = EvaluateOptions(task="pose", clips="a*", samples=np.int64(2), shift=np.float32(2), crop=np.True_)
    assert repr(options) == repr(EvaluateOptions(task="pose", clips=("a*",), samples=2, shift=2.0, crop=True))


def test_overwrite_rejects_string(tmp_path):
    with pytest.raises(UserError, match="overwrite must be True or False"):
        check_destination(tmp_path, "no")
