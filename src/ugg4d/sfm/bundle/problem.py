"""The inputs, unknowns and result of bundle adjustment. Pixel coordinates are at the working size."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import compute_relative_pose
from ugg4d.matching.matches import Matches
from ugg4d.matching.view_graph import ImagePair, ViewGraph
from ugg4d.runtime.array_types import Bool, Flags, Float, Indices, Int, Intrinsics, Pixels, Poses, Series
from ugg4d.runtime.stack import DiskBackedStack, Stack
from ugg4d.sfm.bundle.packed_matches import PackedMatches
from ugg4d.sfm.bundle.residuals import TOLERANCE, Edges, MatchRows, PerPoint
from ugg4d.sfm.config import SfmConfig
from ugg4d.sfm.rolling_shutter import Shutter

ALIGNMENT_TERMS = 4
HINT_FOCAL_WEIGHT = 3e4
"""The `focal_weight` of a focal length from EXIF."""
_MAX_TARGETS = 12


@dataclass(frozen=True)
class State:
    c2w: Poses
    intrinsics: Intrinsics
    log_inverse_depth: Sequence[PerPoint]
    alignment: Float[np.ndarray, "K 4"]
    """Coefficients of `Problem.compute_alignment_basis`, which correct the smooth errors of the predicted depth."""
    distortion: Series
    """The division model's coefficient, with half the image's diagonal as the unit of radius."""
    readout: float = 0.0
    """The rolling shutter's readout time, in frames."""

    @staticmethod
    def from_pinhole(c2w: Poses, intrinsics: Intrinsics, log_inverse_depth: Sequence[PerPoint]) -> "State":
        count = len(c2w)
        return State(c2w, intrinsics, log_inverse_depth, np.zeros((count, ALIGNMENT_TERMS)), np.zeros(count))


@dataclass(frozen=True)
class IntrinsicsModel:
    """Which keyframes share intrinsics, the prior on their focal length, and which terms are free."""

    groups: Indices
    log_focal: Series
    focal_weight: Series
    """The weight of the `log_focal` prior, summed over the keyframe's group."""
    known: Flags
    """The keyframes whose intrinsics were given."""
    zoom: bool = False
    """Whether each keyframe has its own focal length."""
    off_centre: bool = False
    reframed: bool = False
    """Whether each keyframe has its own principal point, as after digital stabilisation."""
    squeezed: bool = False
    """Whether the pixel aspect ratio is free."""
    distorted: bool = False
    """Whether distortion is free. Otherwise a strong prior keeps it near 0."""
    focal_fixed: bool = False
    """Whether each group's focal length stays at its prior. With `zoom`, only its first keyframe's does."""


@dataclass(frozen=True)
class Problem:
    """Sequences have one entry per keyframe."""

    graph: ViewGraph
    packed_matches: Sequence[PackedMatches]
    priors: Stack
    """[K,2,P]: the prior on each point's log inverse depth, and its sigma."""
    median_priors: Series
    shutters: Shutter
    intrinsics_model: IntrinsicsModel
    same_scale_pairs: Int[np.ndarray, "N 2"]
    """Pairs of keyframes whose depth the model predicted jointly."""
    fixed_pose: Flags
    fixed_depth: Flags
    rotation_only: bool = False
    static: Sequence[Bool[np.ndarray, " P"]] | None = None
    """False for points on moving objects."""
    config: SfmConfig = SfmConfig()
    half: int | None = None
    """If set, only the points in this half of each image are used (see `is_in_half`)."""

    def __len__(self) -> int:
        return len(self.graph)

    def select_pairs(self, pairs: Iterable[ImagePair], unmatched: Collection[ImagePair] = ()) -> "Problem":
        """Pack the matches of `pairs`, for each keyframe's `_MAX_TARGETS` best. Pairs in `unmatched` get none."""
        graph, storage = self.graph.select_edges(pairs), DiskBackedStack(np.float32, copy_on_read=False)

        def pack_keyframe(keyframe: int) -> PackedMatches:
            best = sorted(graph.neighbours[keyframe], key=lambda other: -graph.get_edge(keyframe, other).forward.count)
            matches = {other: graph.get_matches(keyframe, other) for other in sorted(best[:_MAX_TARGETS])}
            for other in (other for other in matches if (min(keyframe, other), max(keyframe, other)) in unmatched):
                matches[other] = matches[other].mask_valid(np.zeros(len(matches[other]), bool))
            return self.pack_matches(keyframe, matches, storage)

        return replace(self, packed_matches=[pack_keyframe(keyframe) for keyframe in range(len(graph))])

    def pack_matches(self, keyframe: int, matches: Mapping[int, Matches], storage: DiskBackedStack) -> PackedMatches:
        """Pack `matches` with `priors` rows that hold each point's prior, its sigma and its alignment basis."""
        priors = self.priors[keyframe]
        basis = self.compute_alignment_basis(keyframe, self.graph.points[keyframe], priors[0])
        return PackedMatches.pack(matches, np.vstack([priors, basis]), storage)

    def pack_optics(self, state: State, keyframes: Indices | slice = slice(None)) -> Float[np.ndarray, "K 7"]:
        """Return the rows of `Edges.optics`."""
        sizes = self.graph.views.sizes[keyframes]
        optics = np.empty((len(sizes), 7), np.float32)
        optics[:, :4] = state.intrinsics[keyframes].reshape(-1, 9)[:, (0, 4, 2, 5)]
        optics[:, 4], optics[:, 5], optics[:, 6] = state.readout, state.distortion[keyframes], 4 / (sizes**2).sum(1)
        return optics

    def build_edges(
        self, state: State, keyframe: int, targets: Indices | list[int], points: Pixels, matches: MatchRows
    ) -> Edges:
        cameras, poses = np.append(keyframe, targets), compute_relative_pose(state.c2w[keyframe], state.c2w[targets])
        return Edges(points, matches, poses, self.pack_optics(state, cameras), self.shutters[cameras])

    def reset_depths(self, state: State) -> State:
        """Return `state` with each keyframe's depths at their prior, in its current scale."""
        alignment = state.alignment * np.eye(1, ALIGNMENT_TERMS)
        depths = [prior[0] + float(scale) for prior, scale in zip(self.priors, alignment[:, 0], strict=True)]
        return replace(state, log_inverse_depth=depths, alignment=alignment)

    def is_in_half(self, keyframe: int, points: Pixels, half: int) -> Bool[np.ndarray, " P"]:
        """A half is two diagonally opposite quadrants, so that it spans the image's width and height."""
        right, bottom = (2 * points > self.graph.views.sizes[keyframe]).T
        return (right ^ bottom) == half

    def get_camera(self, state: State, keyframe: int) -> Camera:
        return Camera(state.c2w[keyframe], state.intrinsics[keyframe], self.graph.views.get_size(keyframe))

    def compute_alignment_basis(self, keyframe: int, pixels: Pixels, prior: np.ndarray) -> Float[np.ndarray, "4 ..."]:
        """Return the basis of corrections to the log inverse depth `prior` at `pixels`: scale, range and two tilts."""
        contrast = (prior - self.median_priors[keyframe]).clip(-1.5, 1.5)
        x, y = (pixels[..., axis] / side - 0.5 for axis, side in enumerate(self.graph.views.get_size(keyframe)))
        return np.stack([np.ones_like(prior), contrast, x, y]) * ~self.fixed_depth[keyframe]


@dataclass(frozen=True)
class Solution:
    state: State
    information: Sequence[PerPoint]
    """The matches' information (inverse variance) on each point's log inverse depth."""
    match_cost: float
    match_counts: Indices
    """Per keyframe."""
    focal_information: float
    """The matches' information on the log focal length, with all other unknowns marginalised."""
    distortion_information: float = 0.0
    """Likewise, on the distortion coefficient. It is 0 unless that is free."""

    @property
    def mean_cost(self) -> float:
        """The mean robust cost of a match."""
        return self.match_cost / max(int(self.match_counts.sum()), 1)

    @property
    def support(self) -> float:
        """The approximate inlier count. Unlike the cost, it is comparable between different sets of matches."""
        return float(self.match_counts.sum() - self.match_cost / TOLERANCE**2)
