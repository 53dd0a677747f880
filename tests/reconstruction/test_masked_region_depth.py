"""Correction of the stored maps after a restart, with exact cameras and depth."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from ugg4d import Observation
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.projection import make_pixel_centres, resize_depth, resize_intrinsics
from ugg4d.progress import Progress
from ugg4d.reconstruction.config import ViewGraphConfig
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.map_store import MapStore
from ugg4d.reconstruction.masked_region_depth import MaskedRegion, restore_masked_region
from ugg4d.reconstruction.shot import Shot
from ugg4d.reconstruction.view_graph_builder import match_frames
from ugg4d.runtime.stack import Stack

SIZE, FRAMES = (320, 240), np.arange(8)


def compute_radius(size):
    """Return each pixel's distance from the image centre, in fractions of the frame."""
    return np.linalg.norm(make_pixel_centres(size) / size - 0.5, axis=-1)


@pytest.fixture(scope="module")
def clip():
    return procedural_clip(11, frames=8, size=SIZE, camera="orbit", amount=0.9, moving=0)


@pytest.fixture(scope="module")
def shot(clip):
    """A turntable: the image centre shows the orbit, and the rest a static background."""
    images = np.where(compute_radius(SIZE)[..., None] < 0.33, clip.rgb, 255 - clip.rgb[0, ::-1])
    frames = match_frames(Observation(images, is_video=True), ViewGraphConfig(), Progress(), refine=False)
    views = frames.chain.views
    depth = Stack.wrap([resize_depth(depth, views.get_map_size(0)) for depth in clip.depth])
    prior = Estimate(FRAMES, clip.c2w, resize_intrinsics(clip.intrinsics, SIZE, views.get_size(0)), depth)
    return Shot(frames, FRAMES, prior, [], None)


@pytest.fixture
def builder(clip, shot):
    maps = MapStore(shot.frames.observation, None)
    for frame, depth in enumerate(shot.prior.depth):
        maps.store_frame(shot, frame, depth, np.full_like(depth, 0.9), depth < 0, depth > 0, is_undistorted=False)
    cameras = {"c2w": clip.c2w, "intrinsics": clip.intrinsics, "distortion": [None] * 8}
    return SimpleNamespace(maps=maps, trusted=np.ones(8, bool), **cameras)


def test_masked_object_gets_motion_mask_and_predicted_depth(shot, builder):
    before = builder.maps.depth[:]
    radius = compute_radius(before.shape[:0:-1])
    on_object, predicted = radius < 0.15, before.copy()
    predicted[3, on_object] *= 0.4
    shot = replace(shot, prior=replace(shot.prior, depth=Stack.wrap(0.1 * predicted)))  # the model has its own scale
    context = SimpleNamespace(predictor=SimpleNamespace(predict_depth=lambda *_: None))
    restore_masked_region(MaskedRegion(shot, {3: on_object}, []), builder, context)
    depth, motion = builder.maps.depth[:], builder.maps.matte[:] > 127
    assert np.flatnonzero(motion.any((1, 2))).tolist() == [3]
    assert motion[3, on_object].all() and not motion[3, radius > 0.25].any()
    np.testing.assert_allclose(depth[3, on_object], predicted[3, on_object], rtol=0.03)
    np.testing.assert_array_equal(depth[~motion], before[~motion])


def test_turntable_background_loses_confidence(shot, builder):
    restore_masked_region(MaskedRegion(shot, {}, [FRAMES]), builder, None)
    confident = builder.maps.confidence[:] > 0
    radius = compute_radius(confident.shape[:0:-1])
    assert confident[:, radius < 0.3].mean() > 0.75 and confident[:, radius > 0.4].mean() < 0.01


def test_turntable_subject_is_segmented_in_undistorted_images(clip, shot, builder):
    builder.distortion = [distortion := Distortion("SIMPLE_RADIAL", (-0.5,))] * 8
    remap = distortion.compute_redistortion_map(clip.intrinsics[0], SIZE)
    images = [cv2.remap(image, *remap, cv2.INTER_LINEAR) for image in shot.frames.observation.frames.stack]
    frames = match_frames(Observation(images, is_video=True), ViewGraphConfig(), Progress(), refine=False)
    restore_masked_region(MaskedRegion(replace(shot, frames=frames), {}, [FRAMES]), builder, None)
    confident = builder.maps.confidence[:] > 0
    radius = compute_radius(confident.shape[:0:-1])
    assert confident[:, radius < 0.3].mean() > 0.75 and confident[:, radius > 0.4].mean() < 0.01
