"""The types of subjects, and their paths on the ground."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ugg4d.data.procedural.dynamic.animals import add_quadruped
from ugg4d.data.procedural.dynamic.cameras import CameraPath
from ugg4d.data.procedural.dynamic.people import add_person
from ugg4d.data.procedural.dynamic.rig import Bone, Rig
from ugg4d.data.procedural.dynamic.rigid_bodies import add_car, add_cyclist, add_object
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.runtime.array_types import Poses, Series


@dataclass(frozen=True)
class SubjectType:
    """Lengths are in metres at scale 1."""

    add_solids: Callable[[Bone, Series, float], None]
    size: Vector
    """The width, height and length."""
    silhouette_area: float
    scale_range: tuple[float, float]
    speed_range: tuple[float, float]
    idle_probability: float
    """The probability of moving without locomotion."""
    weights: tuple[float, float]
    """The sampling weights outdoors and indoors."""


SUBJECT_TYPES = (
    SubjectType(add_person, (0.5, 1.72, 0.4), 0.55, (0.85, 1.1), (0.5, 1.9), 0.2, (46, 66)),
    SubjectType(add_person, (0.5, 1.72, 0.5), 0.55, (0.65, 1.1), (1.8, 3.6), 0, (8, 4)),
    SubjectType(add_quadruped, (0.3, 0.75, 0.9), 0.28, (0.55, 1.3), (0.4, 2), 0.3, (13, 20)),
    SubjectType(add_quadruped, (0.3, 0.75, 0.9), 0.28, (1.5, 2.5), (0.6, 3), 0.1, (4, 0)),
    SubjectType(add_car, (1.7, 1.5, 4.2), 4, (0.9, 1.1), (1, 9), 0, (15, 0)),
    SubjectType(add_cyclist, (0.6, 1.7, 1.7), 0.8, (0.9, 1.1), (1.2, 5), 0, (8, 0)),
    SubjectType(add_object, (0.7, 1, 0.7), 0.4, (0.4, 1.2), (0.3, 2), 0, (6, 10)),
)


@dataclass(frozen=True)
class Subject:
    type: SubjectType
    scale: float
    speed: float
    """In metres per second. If `is_moving` is false, it only selects the frozen posture."""
    is_moving: bool

    @staticmethod
    def sample(rng: Rng, is_indoor: bool, is_moving: bool) -> "Subject":
        subject_type = rng.choices(SUBJECT_TYPES, [entry.weights[is_indoor] for entry in SUBJECT_TYPES])[0]
        is_idle = rng.bernoulli(subject_type.idle_probability * (1 if is_moving else 3))
        speed = 0 if is_idle else rng.log_uniform(*subject_type.speed_range)
        return Subject(subject_type, rng.log_uniform(*subject_type.scale_range), speed, is_moving)

    @property
    def size(self) -> np.ndarray:
        return self.scale * np.array(self.type.size)

    def compute_distance(self, area_fraction: float, image_area: float) -> float:
        """Return the depth at which the subject covers `area_fraction` of `image_area`, in squared focal lengths."""
        distance = self.scale * math.sqrt(self.type.silhouette_area / (area_fraction * image_area))
        return max(distance, 0.45 + 0.6 * self.size[2])

    def build_rig(self, rng: Rng, times: Series, root_poses: Poses) -> "Rig":
        root = Bone.create_root(rng, len(times))
        self.type.add_solids(root, times * self.is_moving, self.speed / self.scale)
        return Rig.from_skeleton(root, self.scale, root_poses)


def sample_heading(rng: Rng, camera: CameraPath) -> float:
    """Return a yaw along the camera's translation, against it, along the optical axis, or at random."""
    axial = camera.angles[1] + math.pi * rng.bernoulli(0.6)
    heading = rng.choices([camera.heading, camera.heading + math.pi, axial, rng.angle()], [38, 20, 17, 25])[0]
    return heading + rng.gauss(0, rng.choice([0.01, 0.15]))
