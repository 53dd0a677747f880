"""Conditioning patterns, which select the observed slots of a training clip. Each is named after its task."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from ugg4d.runtime.array_types import Flags
from ugg4d.runtime.errors import UserError

PAPER_PATTERN_WEIGHTS = {"first": 0.10, "all": 0.37, "ends+cameras": 0.38, "first+cameras": 0.10, "first+depth": 0.05}
_PAPER_IDS = {name: f"P{index}" for index, name in enumerate(PAPER_PATTERN_WEIGHTS)}
_NAME = re.compile(r"(all|ends|first|some|none)(\+cameras|\+some-cameras)?(\+depth|\+some-depth)?")


@dataclass(frozen=True)
class Pattern:
    name: str
    slot_selection: dict[str, str]
    """For each stream: all, ends, first, some or none."""

    @staticmethod
    @cache
    def from_name(name: str) -> "Pattern":
        if not (match := _NAME.fullmatch(name)):
            raise UserError(
                f"there is no pattern {name}: expected all, ends, first, some or none, then optionally "
                "+cameras or +some-cameras, then optionally +depth or +some-depth"
            )
        rgb, *suffixes = match.groups("")
        ray, depth = ("some" if "some" in suffix else "all" if suffix else "none" for suffix in suffixes)
        return Pattern(name, {"rgb": rgb, "ray": ray, "depth": depth})

    def is_applicable(self, present: Mapping[str, bool], allowed: Collection[str]) -> bool:
        """Return whether the observed streams are `present`, a target remains, and the pattern is `allowed`."""
        if any(self.slot_selection[name] != "none" and not is_present for name, is_present in present.items()):
            return False
        if all(self.slot_selection[name] == "all" or not is_present for name, is_present in present.items()):
            return False
        if self.name in _PAPER_IDS:
            return _PAPER_IDS[self.name] in allowed
        # Patterns outside the paper follow P1 if they reconstruct, and any other ID if they generate.
        return "P1" in allowed if self.slot_selection["rgb"] == "all" else any(name != "P1" for name in allowed)

    def sample_observed_masks(self, rng: np.random.Generator, slot_count: int) -> dict[str, Flags]:
        return {name: _sample_slot_mask(rng, selection, slot_count) for name, selection in self.slot_selection.items()}


def sample_pattern(
    rng: np.random.Generator,
    weights: Mapping[str, float],
    present: Mapping[str, bool],
    allowed: Collection[str],
    single_frame: bool = False,
) -> Pattern:
    """Sample an applicable pattern by `weights`. With `single_frame`, the RGB frame is always observed."""
    patterns = [Pattern.from_name(name) for name, weight in weights.items() if weight]
    applicable = [pattern for pattern in patterns if pattern.is_applicable(present, allowed)]
    if single_frame:
        applicable = [pattern for pattern in applicable if pattern.slot_selection["rgb"] == "all"]
    if not applicable:
        return Pattern.from_name("all" if single_frame else "first")
    probabilities = np.array([weights[pattern.name] for pattern in applicable])
    return applicable[rng.choice(len(applicable), p=probabilities / probabilities.sum())]


def _sample_slot_mask(rng: np.random.Generator, selection: str, slot_count: int) -> Flags:
    indices = np.arange(slot_count)
    if selection == "some":
        return rng.permutation(slot_count) < rng.integers(1, slot_count)
    choices = {"all": indices, "ends": [0, slot_count - 1], "first": [0], "none": []}
    return np.isin(indices, choices[selection])  # type: ignore[arg-type]
