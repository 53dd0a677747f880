"""The result's depth, confidence and motion maps, with the sky, masks and given depth applied."""

import cv2
import numpy as np

from ugg4d.depth.densification import complete_depth
from ugg4d.depth.masked_object_depth import restore_masked_object
from ugg4d.depth.uncertainty import PRIOR_SIGMA, compute_confidence
from ugg4d.geometry.projection import fill_depth_holes, resize_depth, resize_sparse_depth
from ugg4d.geometry.viewport import resize_image
from ugg4d.imaging.filters import dilate_foreground
from ugg4d.imaging.masks import resize_mask
from ugg4d.imaging.morphology import compute_distance_to, dilate_mask
from ugg4d.matching.resized_frames import compute_working_size
from ugg4d.observation import Observation
from ugg4d.reconstruction.frame_localisation import SolvedFrame
from ugg4d.reconstruction.shot import Shot
from ugg4d.runtime.array_types import Map, Mask, Size
from ugg4d.runtime.stack import DiskBackedStack
from ugg4d.segmentation.backdrop import segment_backdrop
from ugg4d.segmentation.overlays import find_text_mask
from ugg4d.segmentation.sky import compute_background_depth, segment_sky

_MAX_PRIOR_CONFIDENCE = 0.5  # of depth without parallax
_MIN_EDGE_RATIO = 1.5
_OBJECT_MARGIN, _OVERLAY_MARGIN = 3, 4  # pixels at map size
_SUBJECT_MARGIN = 0.06  # of the frame: a turntable subject's mask misses its corners and grazing surfaces


def apply_sky(shot: Shot, solved: SolvedFrame, scale: float, far_depth: float) -> tuple[Map, Map]:
    """Return the frame's depth times `scale`, with the sky at a finite depth, and its confidence.

    The sky and a plain backdrop have confidence 0.
    """
    depth, confidence = solved.depth * np.float32(scale), compute_confidence(solved.depth, solved.sigma)
    colour = shot.frames.chain.views.colour[solved.frame_index]
    confidence = confidence * ~resize_mask(segment_backdrop(colour), confidence.shape[::-1])
    if detail := shot.prior.detail:
        return depth, confidence * ~dilate_mask(detail.sky, 1)
    sky = segment_sky(colour, solved.depth)
    background = compute_background_depth(solved.depth, sky, far_depth)
    beyond = (solved.depth > background) & (solved.sigma > PRIOR_SIGMA / 2)
    depth[beyond] = background * scale
    # A map is coarser than its frame, and upsampling it would otherwise push object borders into the background.
    return 1 / dilate_foreground(1 / depth, _MIN_EDGE_RATIO), confidence * ~(sky | beyond)


class MapStore:
    """Its stacks are indexed by input index. `size` is theirs, by default half the working size."""

    def __init__(self, observation: Observation, size: Size | None) -> None:
        sizes = observation.image_sizes
        width, height = compute_working_size(sizes[0] if (sizes == sizes[0]).all() else (sizes.max(),) * 2)
        self._size, self._given_masks, self._given_depth = (
            size or (width // 2, height // 2),
            observation.masks,
            observation.depth,
        )
        self._depth_size = observation.depth.stack.image_size if observation.depth else self._size
        self.depth, self.confidence = DiskBackedStack(np.float32), DiskBackedStack(np.float16)
        self.matte, self.unmasked = DiskBackedStack(np.uint8), DiskBackedStack(bool)
        self.fixed_depth = DiskBackedStack(bool) if observation.depth else None

    def store_frame(
        self, shot: Shot, frame: int, depth: Map, confidence: Map, motion: Map, coverage: Mask, is_undistorted: bool
    ) -> None:
        """`coverage` is the part of the frame that the model sees."""
        observation, views, index = shot.frames.observation, shot.frames.chain.views, shot.frames.input_indices[frame]
        size, masked = depth.shape[::-1], views.get_mask(frame)
        excluded = resize_mask(self._find_excluded(index, masked, is_undistorted), size)
        is_given = np.zeros(confidence.shape, bool)
        if frame in observation.depth:
            colour = resize_image(observation.frames[frame], size) if shot.prior.detail else views.colour[frame]
            given = observation.depth[frame]
            depth = complete_depth(given, depth, colour)
            depth = np.where(resize_mask(excluded, depth.shape[::-1]), given, depth)
            is_given = resize_sparse_depth(given, size) > 0
            confidence = np.where(is_given, 1, confidence)
        else:
            valid = resize_mask(coverage, size) & ~excluded
            depth, confidence = depth * valid, confidence * valid
        self.depth[index] = resize_depth(depth, self._depth_size)
        self.unmasked[index] = unmasked = ~resize_mask(masked, self._size)
        self.confidence[index] = cv2.resize(confidence, self._size) * unmasked
        if self.fixed_depth is not None:
            self.fixed_depth[index] = (cv2.resize(is_given * np.uint8(255), self._size) == 255) & unmasked
        self.matte[index] = np.rint(255 * cv2.resize(motion * ~resize_mask(masked, size), self._size))

    def restore_object(self, index: int, mask: Mask, predicted_depth: Map) -> None:
        """Give the moving object in `mask`, which was masked for the solver, the model's depth and a motion mask."""
        depth = self.depth[index]
        size = depth.shape[::-1]
        coarse = resize_mask(dilate_mask(resize_mask(mask, self._size), _OBJECT_MARGIN), size)
        measured = resize_mask(self.confidence[index] > _MAX_PRIOR_CONFIDENCE, size)
        object_depth, motion = restore_masked_object(
            fill_depth_holes(depth),
            resize_depth(predicted_depth, size),
            coarse,
            resize_mask(self.matte[index] > 127, size),
            measured,
        )
        if index in self._given_depth:
            object_depth = np.where(depth > 0, depth, object_depth)
        self.depth[index] = np.where(motion & (coarse | (depth > 0)), object_depth, depth)
        self.matte[index] = cv2.resize(motion * np.uint8(255), self._size)
        self.unmasked[index] = self.unmasked[index] | resize_mask(coarse, self._size)

    def restrict_to_subject(self, index: int, subject: Mask) -> None:
        """Fill the depth holes around `subject`. Pixels outside it get confidence 0, which the cloud omits."""
        depth = self.depth[index]
        nearby = resize_mask(dilate_mask(subject, _SUBJECT_MARGIN * max(subject.shape)), depth.shape[::-1])
        if index in self._given_masks:
            nearby &= resize_mask(self._given_masks[index], depth.shape[::-1])
        self.depth[index] = np.where(nearby, fill_depth_holes(depth), depth)
        self.confidence[index] = self.confidence[index] * resize_mask(subject, self._size)
        if self.fixed_depth is not None:
            self.fixed_depth[index] = self.fixed_depth[index] & resize_mask(subject, self._size)

    def _find_excluded(self, index: int, masked: Mask, is_undistorted: bool) -> Mask:
        """Return the pixels without depth: the given mask, and the interior of detected masks except over text.

        The scene shows in a detected mask's margin and between letters, so those pixels only lose their confidence.
        """
        if not masked.any():
            return masked
        given = np.zeros_like(masked)
        if index in self._given_masks and not is_undistorted:
            kept, size = self._given_masks[index], masked.shape[::-1]
            given, masked = ~resize_mask(kept, size), masked & ~dilate_mask(resize_mask(~kept, size), 1)
        return given | (compute_distance_to(~masked) > _OVERLAY_MARGIN) & ~find_text_mask(masked)
