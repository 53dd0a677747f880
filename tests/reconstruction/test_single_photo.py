"""The shipped detail decoder, on procedural photos with seeds held out from training."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

import ugg4d
from ugg4d.data.procedural import procedural_clip
from ugg4d.data.procedural.stills.still import decode_jpeg, render_random_still
from ugg4d.geometry.poses import compute_angle_between
from ugg4d.geometry.projection import find_depth_edges, resize_depth
from ugg4d.model.model_directory import CONFIG_FILE, DETAIL_FILE, NANO_DIRECTORY
from ugg4d.runtime.errors import UserError


def compute_edge_recall(depth, truth):
    """Return the fraction of true depth edges with an estimated edge within two pixels."""
    edges = find_depth_edges(resize_depth(depth, truth.shape[::-1])).view(np.uint8)
    return cv2.dilate(edges, np.ones((5, 5)))[find_depth_edges(truth, 1.3)].mean()


@pytest.fixture(scope="module")
def street(nano):
    still = render_random_still("road", -3, 448 * 336)
    return still, nano.reconstruct([decode_jpeg(still.jpeg)])


def test_decoder_recovers_depth_edges(nano):
    still = render_random_still("thing", -1, 448 * 336)
    sharp, sampled = (nano.reconstruct([decode_jpeg(still.jpeg)], refine=refine).maps for refine in (True, False))
    height, width = sharp.depth[0].shape
    assert width * height >= 448 * 336
    assert width / height == pytest.approx(still.depth.shape[1] / still.depth.shape[0], rel=0.05)
    assert compute_edge_recall(sharp.depth[0], still.depth) > 0.7 > compute_edge_recall(sampled.depth[0], still.depth)


def test_sky_has_zero_confidence_and_gravity_is_estimated(street):
    still, scene = street
    sky = cv2.resize(scene.maps.confidence[0].astype(np.float32), still.depth.shape[::-1]) == 0
    assert sky[still.depth == 0].mean() > 0.8 > 0.05 > sky[still.depth > 0].mean()
    assert compute_angle_between(scene.up[0], still.up) < 5


def test_static_camera_gives_sharp_and_stable_depth(nano):
    clip = procedural_clip(5, frames=6, camera="still", moving=0, size=(256, 192))
    noise = np.random.default_rng(0).normal(0, 2, clip.rgb.shape)
    depth = np.asarray(nano.reconstruct(list((clip.rgb + noise).clip(0, 255).astype(np.uint8))).maps.depth)
    assert compute_edge_recall(depth[3], clip.depth[3]) > 0.6
    assert np.median(np.abs(np.diff(np.log(depth), axis=0))) < 0.005


def test_decoder_file_is_required_only_if_config_names_it(nano, room, tmp_path):
    directory = shutil.copytree(NANO_DIRECTORY, tmp_path / "model", ignore=shutil.ignore_patterns(DETAIL_FILE))
    with pytest.raises(UserError, match=f"{DETAIL_FILE} is missing"):
        ugg4d.Pipeline.load(directory, device="cpu")
    config = json.loads((directory / CONFIG_FILE).read_text()) | {"format_version": 1}
    del config["codec"]["detail"]
    (directory / CONFIG_FILE).write_text(json.dumps(config))
    without_decoder = ugg4d.Pipeline.load(directory, device="cpu")
    assert without_decoder.model.config.codec == replace(nano.model.config.codec, detail=None)
    actual, expected = without_decoder.reconstruct([room.rgb[0]]), nano.reconstruct([room.rgb[0]], refine=False)
    np.testing.assert_array_equal(actual.maps.depth[0], expected.maps.depth[0])
