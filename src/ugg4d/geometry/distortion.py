"""COLMAP's lens distortion models, and their undistortion maps."""

from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType

import cv2
import numpy as np

from ugg4d.runtime.array_types import Intrinsics, Map, Size

_POLYNOMIAL = ("SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV")
_FISHEYE = ("SIMPLE_FISHEYE", "FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "OPENCV_FISHEYE")
_PINHOLE_AT_ZERO = (*_POLYNOMIAL, "SIMPLE_PINHOLE", "PINHOLE", "FOV", "SIMPLE_DIVISION", "DIVISION")


@dataclass(frozen=True)
class Distortion:
    model: str
    """COLMAP's camera model name."""
    coefficients: tuple[float, ...]
    """In COLMAP's order, which is OpenCV's: k1 k2 p1 p2 k3 k4 k5 k6, or k1 k2 k3 k4 for a fisheye."""

    @staticmethod
    def from_coefficients(model: str, coefficients: tuple[float, ...]) -> "Distortion | None":
        """Return None if `model` with these `coefficients` is a pinhole."""
        return None if model in _PINHOLE_AT_ZERO and not any(coefficients) else Distortion(model, coefficients)

    @property
    def is_supported(self) -> bool:
        return self.model in (*_POLYNOMIAL, *_FISHEYE)

    def compute_undistortion_map(self, intrinsics: Intrinsics, size: Size) -> tuple[Map, Map]:
        """Return `cv2.remap` maps: the distorted position of each pixel of a pinhole with the same `intrinsics`."""
        return _compute_undistortion_map(self, tuple(intrinsics.flat), size)

    def compute_redistortion_map(self, intrinsics: Intrinsics, size: Size) -> tuple[Map, Map]:
        """Return the inverse maps: the pinhole position of each pixel of the distorted image."""
        module, matrix, coefficients = _to_opencv(self, intrinsics)
        pixels = np.mgrid[: size[0], : size[1]].T.reshape(-1, 1, 2).astype(np.float32)
        criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-4)
        # OpenCV 5 merged undistortPointsIter into undistortPoints.
        undistort = getattr(module, "undistortPointsIter", module.undistortPoints)
        undistorted = undistort(pixels, matrix, coefficients, R=np.eye(3), P=matrix, criteria=criteria)
        x, y = undistorted.reshape(size[1], size[0], 2).transpose(2, 0, 1)
        return x, y


@lru_cache(2)
def _compute_undistortion_map(distortion: Distortion, intrinsics: tuple[float, ...], size: Size) -> tuple[Map, Map]:
    module, matrix, coefficients = _to_opencv(distortion, np.reshape(intrinsics, (3, 3)))
    return module.initUndistortRectifyMap(matrix, coefficients, np.eye(3), matrix, size, cv2.CV_32FC1)


def _to_opencv(distortion: Distortion, intrinsics: Intrinsics) -> tuple[ModuleType, Intrinsics, np.ndarray]:
    matrix = intrinsics.astype(float)
    # OpenCV puts pixel centres at integer coordinates.
    matrix[:2, 2] -= 0.5
    module, count = (cv2.fisheye, 4) if distortion.model in _FISHEYE else (cv2, 8)
    return module, matrix, np.array([*distortion.coefficients, *[0.0] * count][:count])
