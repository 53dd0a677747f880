"""Correction of the maps of a shot that was solved with a coarse mask over its dominant moving object."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ugg4d.depth.propagation import GreyView
from ugg4d.depth.temporal_filter import repredict_depth
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import fill_depth_holes, make_pixel_centres, resize_depth
from ugg4d.imaging.masks import resize_mask
from ugg4d.imaging.morphology import dilate_mask
from ugg4d.io.undistort import undistort_map
from ugg4d.reconstruction.scene_builder import SceneBuilder
from ugg4d.reconstruction.shot import Context, Shot
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.runtime.array_types import Indices, Mask
from ugg4d.runtime.stack import DiskBackedStack
from ugg4d.runtime.subsampling import count_within_radius, sample_uniform_indices
from ugg4d.segmentation.turntable import classify_rotating_pixels, compute_subject_mask, select_rotated_views

_MAX_SOURCE_VIEWS = 40  # frames whose points outline the subject in all frames


@dataclass(frozen=True)
class MaskedRegion:
    original: Shot
    """The shot before masking."""
    masks: Mapping[int, Mask]
    """By position in `original.frame_indices`."""
    orbits: list[Indices]
    """If the masks cover a turntable's background, the input indices of each resulting shot, in order."""


def restore_masked_region(region: MaskedRegion, builder: SceneBuilder, context: Context) -> None:
    """Turn a masked object into a moving object with depth, or cut a turntable's subject from its background."""
    shot, empty = region.original, np.zeros((1, 1), bool)
    if region.orbits:
        for input_indices in region.orbits:
            _segment_turntable_subject(builder, shot.frames, input_indices)
        return
    prior, positions = shot.prior, np.searchsorted(shot.frame_indices, shot.prior.frame_indices)
    # The frames up to the next keyframe are corrected too, as their depth came from inpainted images.
    affected = count_within_radius(np.isin(positions, list(region.masks)), 1) > 0
    masks = {keyframe: region.masks.get(positions[keyframe], empty) for keyframe in np.flatnonzero(affected).tolist()}
    predict = partial(context.predictor.predict_depth, shot.frames)
    prior = replace(prior, depth=repredict_depth(prior.depth, prior.frame_indices, masks, predict))
    affected_frames = np.interp(np.arange(len(shot.frame_indices)), positions, affected) == 1
    for position, depth in enumerate(prior.propagate_depth(shot.frames.chain, shot.frame_indices)):
        if affected_frames[position]:
            index = shot.frames.input_indices[shot.frame_indices[position]]
            mask = resize_mask(region.masks.get(position, empty), depth.shape[::-1])
            frame_size = shot.frames.observation.get_frame_size(shot.frame_indices[position])
            undistort = partial(
                undistort_map,
                distortion=builder.distortion[index],
                intrinsics=builder.intrinsics[index],
                size=frame_size,
            )
            builder.maps.restore_object(index, undistort(mask), fill_depth_holes(undistort(depth)))


def _segment_turntable_subject(builder: SceneBuilder, frames: MatchedFrames, input_indices: Indices) -> None:
    """`frames` holds the images with their background, and with their distortion."""
    frame_indices, c2w = {index: frame for frame, index in enumerate(frames.input_indices)}, builder.c2w[input_indices]
    source_views = sample_uniform_indices(len(input_indices), _MAX_SOURCE_VIEWS)
    labels, points = DiskBackedStack(bool), [np.empty((0, 3))]

    def get_view(position: int) -> GreyView:
        index = input_indices[position]
        camera = Camera(
            c2w[position], builder.intrinsics[index], frames.observation.get_frame_size(frame_indices[index])
        )
        view = GreyView.from_frame(frames.chain.views, frame_indices[index], camera)
        return view._replace(grey=undistort_map(view.grey, builder.distortion[index], camera.intrinsics, camera.size))

    for position, index in enumerate(input_indices):
        view, others = get_view(position), list(map(get_view, select_rotated_views(c2w, position)))
        if not others:
            return
        depth = resize_depth(builder.maps.depth[index], view.camera.size)
        labels[position] = rotating, _ = np.stack(classify_rotating_pixels(view, depth, others))
        if position in source_views and builder.trusted[index]:
            interior = ~dilate_mask(~rotating, 2)
            points.append(
                view.camera.unproject(make_pixel_centres(view.camera.size)[interior][::4], depth[interior][::4])
            )
    subject = np.vstack(points)
    for position, index in enumerate(input_indices):
        builder.maps.restrict_to_subject(
            index, compute_subject_mask(get_view(position).camera, subject, *labels[position])
        )
