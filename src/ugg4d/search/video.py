"""Test-time search for generation: select the video whose optical flow agrees best with its geometry."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import fill_depth_holes, make_pixel_centres, resize_depth
from ugg4d.matching.flow_estimators import FlowEstimator
from ugg4d.matching.optical_flow import compute_flow_magnitude, find_in_bounds, warp_image
from ugg4d.matching.pair_flows import FramePair, PairFlows
from ugg4d.runtime.array_types import Float, Indices, Intrinsics, Poses, UInt8
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.sampling.sample import Sample
from ugg4d.sampling.window import Window
from ugg4d.scene_data import Candidate
from ugg4d.search.selection import record_candidate

_SCORED_FRAMES = 9
_PATH_WEIGHT = 10
_MAX_FLOW_ERROR = 0.05
"""Flow errors are truncated at this fraction of the frame width."""


def select_video(window: Window) -> tuple[Sample, list[Candidate]]:
    """Return the window's best sample, and a record of every candidate if there are several."""
    if window.settings.samples == 1:
        return next(window.draw_samples()), []
    best, winner, records = None, 0, []
    frames = np.array(sample_uniform_frames(range(window.observation.length), _SCORED_FRAMES))
    # Only the best sample so far is kept, because a decoded video is large.
    for index, sample in enumerate(window.draw_samples()):
        records.append(record_candidate(window, sample, frames, _score_sample(window, sample, frames)))
        if best is None or records[index].scores["video"] < records[winner].scores["video"]:
            best, winner = sample, index
    assert best is not None
    records[winner] = replace(records[winner], won=("video",))
    return best, records


def score_video(
    rgb: UInt8[np.ndarray, "T h w 3"],
    depth: Sequence[Float[np.ndarray, "h w"]],
    c2w: Poses,
    intrinsics: Intrinsics,
    estimator: FlowEstimator,
) -> dict[str, float]:
    """Return scores, lower being better; `video` is a weighted sum of the others. `intrinsics` are in `rgb`'s pixels.

    `path` is the error between measured and rigid flow, in frame widths. `colour` (in full scales) and `depth` (a log
    ratio) are the changes of a point between consecutive frames.
    """
    size = (rgb.shape[2], rgb.shape[1])
    flows = PairFlows.from_estimator(dict(enumerate(rgb)), size, estimator)
    cameras = [Camera(*values, size).resize(flows.size) for values in zip(c2w, intrinsics, strict=True)]
    maps = [resize_depth(fill_depth_holes(values), flows.size) for values in depth]
    pairs: list[FramePair] = [(frame, frame + 1) for frame in range(len(rgb) - 1)]
    errors = []
    for (first, second), measured in zip(pairs, flows.get_flows(pairs), strict=True):
        rigid = cameras[first].compute_rigid_flow(cameras[second], maps[first])
        inside = find_in_bounds(rigid)
        if not inside.any():
            errors.append([_MAX_FLOW_ERROR, 1.0, 1.0])
            continue
        flow_error = np.minimum(compute_flow_magnitude(measured - rigid) / flows.size[0], _MAX_FLOW_ERROR)
        colour = np.abs(warp_image(flows.get_image(second), rigid) - flows.get_image(first).astype(np.float32)) / 255
        points = cameras[first].unproject(make_pixel_centres(flows.size), maps[first])
        expected_depth = cameras[second].project(points)[1]
        depth_error = np.abs(np.log(warp_image(maps[second], rigid)[inside] / expected_depth[inside]))
        errors.append([flow_error[inside].mean(), colour[inside].mean(), np.median(depth_error)])
    scores = dict(zip(("path", "colour", "depth"), np.mean(errors, axis=0).tolist(), strict=True))
    return {"video": _PATH_WEIGHT * scores["path"] + scores["colour"] + scores["depth"]} | scores


def _score_sample(window: Window, sample: Sample, frames: Indices) -> dict[str, float]:
    """Score `sample` against the requested cameras where they are given, and against its own elsewhere."""
    observation, view = window.observation, window.view
    c2w = np.where(observation.has_pose[:, None, None], observation.c2w, sample.c2w)[frames]
    intrinsics = np.where(observation.has_intrinsics[:, None, None], observation.intrinsics, sample.intrinsics)[frames]
    depth = [view.crop(sample.depth[frame]) for frame in frames]
    return score_video(sample.rgb[frames], depth, c2w, view.from_frame @ intrinsics, window.flow_estimator)
