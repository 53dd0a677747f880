"""Focal length and up vector from one image's vanishing points, assuming a Manhattan world."""

from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.geometry.gravity_alignment import Direction
from ugg4d.geometry.poses import compute_se3_exp, normalise_vectors
from ugg4d.runtime.array_types import Float, Image

type Segments = Float[np.ndarray, "N 2 2"]

_MIN_LINE_LENGTH = 0.04  # fraction of the image's long side
_MAX_LINES, _INDEPENDENT_LINES = 160, 30
_OUTLIER_FRACTION = 0.4  # lines that follow none of the three axes
_ENDPOINT_SIGMA, _MIN_ANGLE_SIGMA = 0.001, np.radians(0.3)  # in long sides; the error that lens distortion adds
_TILT_SIGMA, _HEADING_SIGMA = 0.06, 100  # of the priors, in radians
_PREDICTED_FOCAL_SIGMA = 0.1  # of its logarithm
_HEADINGS, _REFINED_HYPOTHESES = np.radians(np.arange(0, 90, 9)), 5
_SIGMA_SCALES = (8, 6, 4, 3, 2, 1.5, 1, 1, 1, 1)
_DIFFERENCE_STEP = 1e-5


class ManhattanFit(NamedTuple):
    """The MAP estimate."""

    focal: float
    up: Direction
    evidence: float
    """The log-likelihood ratio against lines of random orientation."""


def detect_line_segments(image: Image) -> Segments:
    """Return the endpoints of the long line segments, in pixels."""
    lines = cv2.createLineSegmentDetector().detect(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]
    segments = np.empty((0, 2, 2)) if lines is None else lines.reshape(-1, 2, 2) + 0.5
    return segments[np.linalg.norm(segments[:, 0] - segments[:, 1], axis=1) > _MIN_LINE_LENGTH * max(image.shape[:2])]


def estimate_focal_from_lines(segments: Segments, focal: float, up: Direction) -> float:
    """Correct a predicted `focal` length. It hardly changes for a fronto-parallel wall, or a natural scene."""
    return fit_manhattan_frame(segments, focal, up, _PREDICTED_FOCAL_SIGMA).focal


def fit_manhattan_frame(segments: Segments, focal: float, up: Direction, focal_sigma: float) -> ManhattanFit:
    """Fit three orthogonal axes, with `focal` and `up` as priors. Lengths are in long sides, from the image centre."""
    lengths = np.linalg.norm(segments[:, 0] - segments[:, 1], axis=1)
    longest = np.argsort(-lengths)[:_MAX_LINES]
    if not len(longest):
        return ManhattanFit(focal, up, 0.0)
    prior_sigmas = np.array([_TILT_SIGMA, _TILT_SIGMA, _HEADING_SIGMA, focal_sigma])
    segments, sigmas = segments[longest], np.hypot(_ENDPOINT_SIGMA / lengths[longest], _MIN_ANGLE_SIGMA)
    midpoints, tangents = segments.mean(1), normalise_vectors(segments[:, 1] - segments[:, 0])
    weight, level = min(_INDEPENDENT_LINES / len(segments), 1), np.linalg.svd(up[None])[2][[1, 2, 0]].T

    def compute_sines(hypotheses: Float[np.ndarray, "*B 4"]) -> Float[np.ndarray, "*B 3 N"]:
        """Return the sine of the angle between each line and the direction to each vanishing point."""
        twists = np.concatenate([0 * hypotheses[..., :3], hypotheses[..., :3]], -1)
        tilt = compute_se3_exp(twists * (1, 1, 1, 1, 1, 0))[..., :3, :3]
        yaw = compute_se3_exp(twists * (1, 1, 1, 0, 0, 1))[..., :3, :3]
        x, y, z = np.moveaxis(level @ tilt @ yaw, -2, 0)[..., None]
        scale = focal * np.exp(hypotheses[..., 3, None, None])
        dx, dy = scale * x - z * midpoints[:, 0], scale * y - z * midpoints[:, 1]
        return (dx * tangents[:, 1] - dy * tangents[:, 0]) / np.sqrt(dx**2 + dy**2 + 1e-12)

    offset = min(2.5 * focal_sigma, 0.25)
    hypotheses = np.array([(0, 0, heading, log_focal) for heading in _HEADINGS for log_focal in (-offset, offset)])
    perturbations = np.vstack([np.zeros(4), _DIFFERENCE_STEP * np.eye(4)])
    for factor in _SIGMA_SCALES:
        errors = compute_sines(hypotheses[:, None] + perturbations) / (factor * sigmas)
        error = errors[:, 0]
        jacobian = (errors[:, 1:] - errors[:, :1]).reshape(len(hypotheses), 4, -1) / _DIFFERENCE_STEP
        # Student's t with 3 degrees of freedom, for both the lines and the prior.
        line_t, prior_t = 1 + error**2 / 3, 1 + (hypotheses / prior_sigmas) ** 2 / 3
        likelihood = (1 - _OUTLIER_FRACTION) / 3 * 0.368 * np.pi / (factor * sigmas) / line_t**2
        total = _OUTLIER_FRACTION + likelihood.sum(1, keepdims=True)
        scores = weight * np.log(total).sum((1, 2)) - 2 * np.log(prior_t).sum(1)
        weighted = jacobian * (weight * likelihood / total / line_t).reshape(len(hypotheses), 1, -1)
        precision = 1 / (prior_sigmas**2 * prior_t)
        gradient = weighted @ error.reshape(len(hypotheses), -1, 1) + (precision * hypotheses)[..., None]
        hessian = weighted @ jacobian.mT + precision[:, None] * np.eye(4)
        hypotheses = hypotheses - np.linalg.solve(hessian, gradient)[..., 0]
        hypotheses = hypotheses[np.argsort(-scores)[: _REFINED_HYPOTHESES if factor <= 3 else None]]
    best = hypotheses[0]
    axis = level @ compute_se3_exp(np.array([0, 0, 0, *best[:2], 0]))[:3, 2]
    up = axis * np.sign(axis @ up)
    return ManhattanFit(focal * float(np.exp(best[3])), up, float(scores.max()))
