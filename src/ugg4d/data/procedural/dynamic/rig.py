"""Articulated bodies: solids that are attached to rigid bones, each with one pose per frame."""

from dataclasses import dataclass, field

import numpy as np

from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import ZERO, SceneNode
from ugg4d.data.procedural.trajectories import compute_euler_rotations
from ugg4d.data.procedural.world import Solids
from ugg4d.geometry.poses import make_identity_poses, make_poses
from ugg4d.runtime.array_types import Float, Int, Poses, Series

type Channel = float | Series
"""A constant, or one value per frame."""


@dataclass(frozen=True)
class Bone:
    """A coordinate frame with y up and z forward. Bones attached to one another share the list `skeleton`."""

    node: SceneNode
    poses: Poses
    skeleton: "list[Bone]" = field(default_factory=list)

    @staticmethod
    def create_root(rng: Rng, frame_count: int) -> "Bone":
        root = Bone(SceneNode(rng), make_identity_poses(frame_count))
        root.skeleton.append(root)
        return root

    def attach_bone(
        self, offset: tuple[Channel, Channel, Channel] = ZERO, pitch: Channel = 0, yaw: Channel = 0, roll: Channel = 0
    ) -> "Bone":
        """Return a child bone. A positive `pitch` rotates its +y axis forward and its -y axis backward."""
        channels = np.empty((len(self.poses), 6))
        for column, values in enumerate((*offset, pitch, yaw, roll)):
            channels[:, column] = values
        local_poses = make_poses(compute_euler_rotations(channels[:, 3:]), channels[:, :3])
        child = Bone(SceneNode(self.node.rng), self.poses @ local_poses, self.skeleton)
        self.skeleton.append(child)
        return child

    def attach_limb(
        self,
        offset: Vector,
        target_y: Channel,
        target_z: Channel,
        lengths: tuple[float, float],
        bend_sign: int = 1,
    ) -> "tuple[Bone, Bone, Bone]":
        """Solve two-bone inverse kinematics in the y-z plane, from `offset` to the target in this bone's frame.

        Returns the upper and the lower segment, which extend along -y, and an end effector with this bone's
        orientation. The middle joint points forward if `bend_sign` is 1, and backward if it is -1.
        """
        (a, b), y, z = lengths, target_y - offset[1], target_z - offset[2]
        distance = np.clip(np.hypot(y, z), abs(a - b) + 1e-3, a + b - 1e-4)
        pitch = np.arctan2(-z, -y) - bend_sign * np.arccos((a * a + distance**2 - b * b) / (2 * a * distance))
        flexion = bend_sign * np.arccos((distance**2 - a * a - b * b) / (2 * a * b))
        upper = self.attach_bone(offset, pitch)
        lower = upper.attach_bone((0, -a, 0), flexion)
        return upper, lower, lower.attach_bone((0, -b, 0), -pitch - flexion)


@dataclass(frozen=True)
class Rig:
    solids: Solids
    """In the coordinates of their bones."""
    bone_index: Int[np.ndarray, " P"]
    bone_poses: Float[np.ndarray, "B T 4 4"]

    @staticmethod
    def from_skeleton(root: Bone, scale: float, root_poses: Poses) -> "Rig":
        """Scale the skeleton of `root` uniformly, and move it along the world poses `root_poses`."""
        rows = [row for bone in root.skeleton for row in bone.node.rows]
        solids = SceneNode(root.node.rng, rows=rows).build_solids()
        bone_index = np.repeat(np.arange(len(root.skeleton)), [len(bone.node.rows) for bone in root.skeleton])
        poses = np.stack([bone.poses for bone in root.skeleton])
        poses[..., :3, 3] *= scale
        solids = solids._replace(centre=scale * solids.centre, axes=scale * solids.axes)
        return Rig(solids, bone_index, root_poses @ poses)

    def pose_solids(self, frame: int) -> Solids:
        """Return the solids of `frame`, to be rendered at time 1.

        The bones' translations are stored in `displacement`, which keeps the textures fixed to the surfaces.
        """
        poses = self.bone_poses[self.bone_index, frame]
        rotation = poses[:, :3, :3]
        return self.solids._replace(
            centre=(rotation @ self.solids.centre[..., None])[..., 0],
            axes=rotation @ self.solids.axes,
            texture_rotation=rotation @ self.solids.texture_rotation,
            displacement=poses[:, :3, 3],
        )

    def bake_solids(self, frame: int) -> Solids:
        """Return the solids of `frame` as static solids."""
        solids = self.pose_solids(frame)
        return solids._replace(centre=solids.centre + solids.displacement, displacement=np.zeros_like(solids.centre))
