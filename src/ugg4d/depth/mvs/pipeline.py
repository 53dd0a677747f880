"""Multi-view stereo on a solved scene: a wide search, fusion and plane fitting, a narrow search, and a last fusion."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from ugg4d.depth.mvs.depth_fusion import FusedDepth
from ugg4d.depth.mvs.disparity_search import SearchBand, match_view
from ugg4d.depth.mvs.planes import flatten_textureless_regions
from ugg4d.depth.mvs.view_selection import ViewSelector
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.projection import fill_depth_holes, find_depth_edges, resize_depth
from ugg4d.geometry.viewport import limit_size, resize_image
from ugg4d.progress import Progress
from ugg4d.render.raster import warp_depth
from ugg4d.runtime.array_types import Map, Mask, Size
from ugg4d.runtime.stack import DiskBackedStack, SparseStack
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import Maps, SceneData

MAX_PIXELS = 1 << 20
_WIDE_BANDS, _NARROW_BANDS = (SearchBand(4, 64, 0.7), SearchBand(1, 48, 0.7)), (SearchBand(1, 32, 0.55),)
_MAX_FUSED_VIEWS = 6
_FIXED_CONFIDENCE, _MAX_STEREO_CONFIDENCE = 1.0, 0.99
# Factors on the confidence of depth without a distinct match, if the views agree on it and if they do not.
_CONSISTENT_FACTOR, _INCONSISTENT_FACTOR = 0.8, 0.4


def compute_dense_maps(scene: SceneData, progress: Progress) -> Maps:
    """Return the maps of `scene` with stereo depth and confidence at the frames' size, up to `MAX_PIXELS`.

    Fixed, unknown and moving depth is unchanged, as is that of untrusted frames and of shots without parallax.
    If that leaves nothing to match, `scene.maps` itself is returned.
    """
    masks = scene.fixed_depth
    fixed_fractions = np.zeros(len(scene)) if masks is None else np.array([mask.mean() for mask in masks])
    shots = [frames for shot in scene.shot_ranges if len(frames := _select_usable_frames(scene, shot)) > 1]
    selectors = [ViewSelector(scene, frames) for frames in shots if fixed_fractions[frames].min() < 1]
    sources = {i: views for shot in selectors for i in shot.keyframes.tolist() if (views := shot.select_sources(i))}
    if not sources:
        return scene.maps

    def map_keyframes(stage: str, function: Callable[[int], np.ndarray]) -> SparseStack:
        results = progress.track(stage, threaded_map(function, sources), len(sources))
        return SparseStack(sources, DiskBackedStack.from_iterable(results))

    wide = _StereoPass(scene, {frame: shot for shot in selectors for frame in shot.all_frames}, MAX_PIXELS // 4, {})
    coarse = map_keyframes("wide stereo", lambda i: wide.match_keyframe(i, sources[i], _WIDE_BANDS))
    fused = map_keyframes("checking views", lambda i: wide.fit_planes(i, coarse))
    narrow = replace(wide, max_pixels=MAX_PIXELS, depths=fused)
    measured = map_keyframes("narrow stereo", lambda i: narrow.match_keyframe(i, sources[i], _NARROW_BANDS))

    width, height = scene.image_sizes.max(0).tolist()
    size = scene.maps.depth.image_size if fixed_fractions.any() else limit_size((width, height), MAX_PIXELS)
    # Keyframes too use the scene's depth as their prior here, so that they do not differ from the other frames.
    final = replace(narrow, depths={})
    results = threaded_map(lambda i: final.compute_final_maps(i, measured, size), range(len(scene)))
    depth, confidence = DiskBackedStack(np.float32), DiskBackedStack(np.float16)
    for frame, maps in enumerate(progress.track("dense depth", results, len(scene))):
        depth[frame], confidence[frame] = maps
    return replace(scene.maps, depth=depth, confidence=confidence)


def _select_usable_frames(scene: SceneData, shot: Sequence[int]) -> list[int]:
    return [frame for frame in scene.select_trusted(shot) if scene.maps.depth[frame].any()]


@dataclass(frozen=True)
class _StereoPass:
    """Stereo on images of up to `max_pixels`. The prior is `depths`, or the scene's depth for frames that it lacks."""

    scene: SceneData
    selectors: Mapping[int, ViewSelector]
    max_pixels: int
    depths: Mapping[int, Map]

    def match_keyframe(self, keyframe: int, sources: Sequence[int], bands: Sequence[SearchBand]) -> np.ndarray:
        """Return [2,H,W]: the depth, which is 0 where moving or unknown, and the match quality."""
        view = self._load_view(keyframe)
        disparity, quality = match_view(view, [self._load_view(source) for source in sources], bands)
        return np.stack([self._compute_static_mask(keyframe, view.camera.size) / disparity, quality]).astype(np.float32)

    def fit_planes(self, keyframe: int, measured: Mapping[int, np.ndarray]) -> Map:
        view, depth, fused = self._fuse_views(keyframe, self._get_view_weights(keyframe, measured), measured)
        return 1 / flatten_textureless_regions(1 / depth, fused.support, view.image)

    def compute_final_maps(self, frame: int, measured: Mapping[int, np.ndarray], size: Size) -> tuple[Map, Map]:
        """Return the depth and confidence of `frame` at `size`."""
        depth = resize_depth(self.scene.maps.depth[frame], size)
        stored = self.scene.maps.confidence[frame].astype(np.float32)
        mask = np.zeros((1, 1), bool) if self.scene.fixed_depth is None else self.scene.fixed_depth[frame]
        fixed = cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_NEAREST_EXACT) > 0
        estimated = np.minimum(cv2.resize(stored, size), _MAX_STEREO_CONFIDENCE)
        confidence = np.where(fixed, _FIXED_CONFIDENCE, estimated) * (depth > 0)
        if mask.all() or not (view_weights := self._get_view_weights(frame, measured)):
            return depth, confidence
        _, dense, fused = self._fuse_views(frame, view_weights, measured)
        dense, agreement = resize_depth(dense, size), cv2.resize(fused.agreement, size)
        dense_confidence = confidence * (_INCONSISTENT_FACTOR + (_CONSISTENT_FACTOR - _INCONSISTENT_FACTOR) * agreement)
        quality = np.sqrt(cv2.resize(fused.quality, size))
        dense_confidence += (_MAX_STEREO_CONFIDENCE - dense_confidence) * agreement * quality
        dense_confidence[find_depth_edges(dense)] /= 2
        replaced = self._compute_static_mask(frame, size) & ~fixed
        return np.where(replaced, dense, depth), np.where(replaced, dense_confidence, confidence)

    def _get_view_weights(self, frame: int, measured: Mapping[int, np.ndarray]) -> dict[int, float]:
        """Weight the nearest keyframes by distance, reaching 0 at the first excluded one, to avoid discontinuities."""
        if frame not in self.selectors:
            return {}
        nearest = self.selectors[frame].find_nearest(frame, _MAX_FUSED_VIEWS + 1)
        max_distance = 1e-9 + nearest[-1][1] * (1 if len(nearest) > _MAX_FUSED_VIEWS else 1.5)
        weights = {i: 1.001 - distance / max_distance for i, distance in nearest[:_MAX_FUSED_VIEWS] if i in measured}
        return weights | {frame: 1.001} if frame in measured else weights

    def _fuse_views(
        self, frame: int, view_weights: Mapping[int, float], measured: Mapping[int, np.ndarray]
    ) -> tuple[PosedImage, Map, FusedDepth]:
        view, depths, qualities = self._load_view(frame), [], []
        static = self._compute_static_mask(frame, view.camera.size)
        for keyframe in view_weights:
            depth, quality = measured[keyframe]
            if keyframe != frame:
                depth, quality = warp_depth(depth, quality, self.scene.camera(keyframe), view.camera)
            depths.append(depth * static)
            qualities.append(quality)
        fused = FusedDepth.from_views(depths, qualities, list(view_weights.values()))
        return view, fused.fill_from_prior(resize_depth(1 / view.disparity, view.camera.size), view.image), fused

    def _load_view(self, frame: int) -> PosedImage:
        camera = self.scene.camera(frame)
        camera = camera.resize(limit_size(camera.size, self.max_pixels))
        image = resize_image(self.scene.frames.get_reduced(camera.size)[frame], camera.size)
        depth = self.depths[frame] if frame in self.depths else self.scene.maps.depth[frame]
        return PosedImage(camera, image, 1 / fill_depth_holes(depth))

    def _compute_static_mask(self, frame: int, size: Size) -> Mask:
        moving = cv2.resize(self.scene.maps.motion[frame] * np.uint8(255), size) > 127
        is_scene = cv2.resize(self.scene.maps.confidence[frame].astype(np.float32), size) > 0
        return ~moving & is_scene & (resize_depth(self.scene.maps.depth[frame], size) > 0)
