"""Motion probabilities for a shot's keyframes, and the sharper prior depth that keyframes with motion get."""

from functools import partial

import numpy as np

from ugg4d.depth.temporal_filter import repredict_depth
from ugg4d.reconstruction.shot import Context, Shot
from ugg4d.runtime.stack import Stack
from ugg4d.runtime.subsampling import count_within_radius
from ugg4d.runtime.threads import threaded_map
from ugg4d.segmentation.keyframe_motion import KeyframeMotion
from ugg4d.sfm.reconstruction import Reconstruction


class MotionSegmenter:
    """Features and depth are computed once for each keyframe, however often the cameras change."""

    def __init__(self, shot: Shot, context: Context) -> None:
        self._shot, self._context, self.prior_depth = shot, context, shot.prior.depth
        self._features = context.predictor.get_appearance(shot.frames).take(shot.prior.frame_indices)
        self.is_repredicted = np.zeros(len(self.prior_depth), bool)

    def segment_motion(self, reconstruction: Reconstruction, pass_count: int) -> Stack | None:
        """Return probabilities [K,h,w], or None if nothing moves."""
        shot, predictor, config = self._shot, self._context.predictor, self._context.config.motion_masks
        # A turntable's subject is one rigid object, on which only highlights would appear to move.
        if shot.frames.is_turntable or not config.enabled:
            return None
        model, stage = predictor.model.motion, partial(self._context.progress.stage, "finding motion")
        with stage():
            coarse = KeyframeMotion(reconstruction, self.prior_depth, model, config).detect_motion()
            selected = count_within_radius(np.array([values.any() for values in coarse]), config.radius) > 0
            list(threaded_map(self._features.__getitem__, np.flatnonzero(selected).tolist()))
        if not selected.any():
            return None
        pending = np.flatnonzero(selected & ~self.is_repredicted & ~reconstruction.problem.fixed_depth).tolist()
        masks, predict = {i: coarse[i] > 0.5 for i in pending}, partial(predictor.predict_depth, shot.frames)
        self.prior_depth = repredict_depth(self.prior_depth, shot.prior.frame_indices, masks, predict)
        self.is_repredicted[pending] = True
        with stage():
            return KeyframeMotion(reconstruction, self.prior_depth, model, config).segment_motion(
                selected, self._features, pass_count
            )
