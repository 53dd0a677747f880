"""The model's cameras and depth, which initialise the solver and stand where it has no measurement."""

from copy import copy
from dataclasses import replace

import numpy as np

from ugg4d.depth.blending import blend_coarse_shape
from ugg4d.findings import Finding
from ugg4d.geometry.gravity_alignment import Direction
from ugg4d.geometry.projection import fill_depth_holes, make_intrinsics, resize_depth, resize_intrinsics
from ugg4d.imaging.filters import snap_to_edges
from ugg4d.matching.flow_chain import FlowChain
from ugg4d.matching.pair_flows import PairFlows
from ugg4d.model.model import Model
from ugg4d.observation import Observation
from ugg4d.options import ReconstructOptions
from ugg4d.progress import Progress
from ugg4d.reconstruction.config import PriorConfig
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.keyframes import select_spaced_frames
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.reconstruction.windows import CandidateSelector, WindowStitcher, split_into_windows
from ugg4d.registration.ground_plane import UpPredictor
from ugg4d.runtime.array_types import Flags, Indices, Map, Mask, Size
from ugg4d.runtime.stack import CachedStack, DiskBackedStack, SparseStack, Stack
from ugg4d.runtime.workload import scale_workload
from ugg4d.sampling.sharpening import MOVING_FRAME_PIXELS, DepthSharpener
from ugg4d.sampling.window import Window
from ugg4d.scene_data import Candidate, SceneData
from ugg4d.search.appearance import make_dino_extractor

_MAX_SKIPPED_GAP = 0.25  # arc length over which the decoder corrects the errors of depth propagated by flow
_MULTI_VIEW_FRACTION = 0.9  # the transformer's share of the coarse shape: it sees several frames, the decoder one
_UP_PIXELS = 40_000  # the up direction is no more accurate with four times as many


class PriorPredictor:
    """Runs the model on frames of a flow chain. It sees only the images: given geometry is applied afterwards."""

    def __init__(
        self,
        model: Model,
        options: ReconstructOptions,
        config: PriorConfig,
        select: CandidateSelector,
        progress: Progress,
    ) -> None:
        self.model, self.options, self.progress, self._config, self._select = model, options, progress, config, select
        self.sharpener = DepthSharpener.from_model(model, options)
        self.candidates: list[Candidate] = []
        self.findings: list[Finding] = []
        self.settings: dict[str, object] = {}
        self.coverage: dict[Size, Mask] = {}
        """For each map size, the part of a frame that the model sees."""
        self._up_by_input_index: dict[int, Direction | None] = {}
        self._cached_features: tuple[FlowChain, Stack] | None = None
        self._window_count, self._candidate_depth = 0, DiskBackedStack(np.float32)
        self._subsamples = model.config.inference.key_frames_only
        # Cameras are as accurate from blurry depth, so the decoder alone runs only after bundle adjustment.
        self._sharpens_prior = options.prior is not None

    def predict_prior(self, frames: MatchedFrames) -> Estimate:
        """Predict the keyframes, or every frame if there is no graph. Each segment has its own world and scale."""
        chain, graph = frames.chain, frames.graph
        requested = np.arange(len(chain)) if graph is None else graph.frame_indices
        spacing, min_count = (self._config.unrefined_spacing, 9) if graph is None else (self._config.spacing, 3)
        cameras, depth = [], DiskBackedStack(np.float32)
        for segment in frames.segments:
            indices = _restrict_to_segment(requested, segment)
            inputs = select_spaced_frames(chain, indices, spacing, min_count) if self._subsamples else np.array(segment)
            sampled = self._sample_segment(frames, inputs)
            if self._sharpens_prior and len(inputs) > 1:
                sampled = self._sharpen_frames(frames, sampled)
            with self.progress.stage("carrying depth"):
                cameras += sampled.interpolate_cameras(chain, indices)
                depth.extend(sampled.propagate_depth(chain, indices))
        c2w, intrinsics = np.stack([camera.c2w for camera in cameras]), [camera.intrinsics for camera in cameras]
        return Estimate(requested, c2w, np.stack(intrinsics), depth)

    def predict_depth(self, frames: MatchedFrames, frame_indices: Indices) -> Stack | None:
        """Predict sharp depth at map size, each segment at any scale. None if the prior propagated no depth."""
        if not self._subsamples:
            return None
        scratch, depth, chain = copy(self), DiskBackedStack(np.float32), frames.chain
        scratch.candidates, scratch.findings, scratch.coverage = [], [], {}  # these describe the prior alone
        features = self._get_features(frames) if self.sharpener.decoder else None
        for segment in frames.segments:
            if len(indices := _restrict_to_segment(frame_indices, segment)):
                skipped = 1 + 2 * np.flatnonzero(np.diff(chain.arc_length[indices][::2]) < _MAX_SKIPPED_GAP)
                sampled = scratch._sample_segment(frames, np.delete(indices, skipped) if features else indices)
                sharp = self._sharpen_frames(frames, sampled.interpolate(chain, indices), features)
                depth.extend(sharp.propagate_depth(chain, indices))
        return depth

    def sharpen_photo(self, frames: MatchedFrames, prior: Estimate) -> Estimate:
        """Decode a frame that overlaps no other at full detail, as the model is its only source of depth."""
        if not self.sharpener:
            return prior
        frame, views = prior.frame_indices[0], frames.chain.views
        size, image = views.get_size(frame), frames.inpaint_images()[frame]
        with self.progress.stage("sharpening"):
            depth = prior.depth[0] * self.coverage[views.get_map_size(frame)]
            detail = self.sharpener.sharpen_photo(image, depth, prior.intrinsics[0, 0, 0] / max(size))
        self._up_by_input_index[frames.input_indices[frame]] = detail.up
        intrinsics = make_intrinsics(detail.focal * max(image.shape[:2]), (image.shape[1], image.shape[0]))
        intrinsics = resize_intrinsics(intrinsics, frames.observation.get_frame_size(frame), size)
        return Estimate(prior.frame_indices, prior.c2w, intrinsics[None], Stack.wrap([detail.depth]), detail)

    def sharpen_keyframes(self, frames: MatchedFrames, prior: Estimate, selected: Flags) -> Stack:
        """Return the depth of `prior`, with sharp outlines in the `selected` keyframes."""
        subset, ranks = prior.take(np.flatnonzero(selected)), np.cumsum(selected) - 1
        if self.sharpener.decoder and not self._sharpens_prior and selected.any():
            sharp = self._sharpen_frames(frames, subset).depth
        else:
            colour = frames.chain.views.colour.take(subset.frame_indices)
            sharp = Stack(len(colour), lambda i: np.exp(snap_to_edges(np.log(subset.depth[i]), colour[i])))
        return Stack(len(selected), lambda i: sharp[ranks[i]] if selected[i] else prior.depth[i])

    def get_appearance(self, frames: MatchedFrames) -> Stack:
        """Return each frame's DINOv2 features. They are computed when first read, so a static shot costs nothing."""
        if (decoder := self.sharpener.decoder) is None:
            return CachedStack(frames.chain.views.colour.map(make_dino_extractor(self.model)), np.float16)
        return self._get_features(frames).map(lambda grid: grid[..., -decoder.dino.width :])

    def make_up_predictor(self, scene: SceneData) -> UpPredictor | None:
        """Return None if the model has no detail decoder."""
        if (decoder := self.sharpener.decoder) is None:
            return None

        def predict_up(input_index: int) -> Direction:
            if (up := self._up_by_input_index.get(input_index)) is None:
                focal = scene.intrinsics[input_index, 0, 0] / scene.image_sizes[input_index].max()
                up = decoder(
                    scene.frames[input_index], fill_depth_holes(scene.maps.depth[input_index]), focal, _UP_PIXELS
                ).up
            assert up is not None
            return up

        return predict_up

    def sample_window(self, frames: MatchedFrames, frame_indices: Indices, is_sparse: bool) -> Estimate:
        """If `is_sparse`, the one or two frames are the ends of a clip whose other frames the model generates."""
        length = self.model.config.inference.sparse_frames if is_sparse else len(frame_indices)
        slots = [*range(max(len(frame_indices) - 1, 1)), length - 1][: len(frame_indices)]
        images = SparseStack(slots, frames.inpaint_images().take(frame_indices))
        observation = Observation(images, length=length, prompt=frames.observation.prompt)
        flows = PairFlows.from_chain(frames.chain, frame_indices) if self._subsamples and not is_sparse else None
        window = Window(
            self.model, observation, self.options, index=self._window_count, flows=flows, observed_only=True
        )
        selection, input_indices = self._select(window), frames.input_indices[frame_indices]
        for candidate in selection.candidates:  # their depth goes to disk, so that a long search does not fill memory
            depth = self._candidate_depth.extend(candidate.depth)
            self.candidates.append(replace(candidate, window=self._window_count, frames=input_indices, depth=depth))
        self._window_count += 1
        self.findings += [*window.findings, *selection.findings]
        self.settings = self.settings or {"task": window.task} | vars(window.settings)
        sizes = frames.observation.get_frame_size(frame_indices[0]), frames.chain.views.get_size(frame_indices[0])
        intrinsics = resize_intrinsics(selection.intrinsics[slots], *sizes)
        return Estimate(frame_indices, selection.c2w[slots], intrinsics, Stack.wrap(selection.depth[slots]))

    def _sample_segment(self, frames: MatchedFrames, frame_indices: Indices) -> Estimate:
        window_length = self.model.config.codec.window
        if frames.graph is not None and self._subsamples:
            window_length = min(window_length, self._config.window_length)
        stitcher, spans = WindowStitcher(), split_into_windows(len(frame_indices), window_length)
        for span in self.progress.track("sampling", spans, len(spans)):
            with scale_workload(len(spans)):
                sampled = self.sample_window(frames, frame_indices[span], is_sparse=len(frame_indices) <= 2)
            stitcher.add_window(span.start, sampled.c2w, sampled.intrinsics, sampled.depth[:])
        size = frames.chain.views.get_map_size(frame_indices[0])
        self.coverage[size] = resize_depth(sampled.depth[0], size) > 0
        return Estimate(frame_indices, np.stack(stitcher.c2w), np.stack(stitcher.intrinsics), stitcher.depth)

    def _sharpen_frames(self, frames: MatchedFrames, sampled: Estimate, features: Stack | None = None) -> Estimate:
        if not self.sharpener:
            return sampled
        views, images, count = frames.chain.views, frames.inpaint_images(), len(sampled.frame_indices)

        def sharpen(index: int) -> Map:
            frame = sampled.frame_indices[index]
            focal, grid = (
                sampled.intrinsics[index, 0, 0] / max(views.get_size(frame)),
                features[frame] if features else None,
            )
            detail = self.sharpener.sharpen_frame(images[frame], sampled.depth[index], focal, grid)
            depth = resize_depth(detail.depth, size := views.get_map_size(frame))
            if self.sharpener.prior:
                return depth
            coarse = resize_depth(fill_depth_holes(sampled.depth[index]), size)
            return blend_coarse_shape(depth, coarse, views.colour[frame], _MULTI_VIEW_FRACTION)

        depths = self.progress.track("sharpening", map(sharpen, range(count)), count)
        return replace(sampled, depth=DiskBackedStack.from_iterable(depths))

    def _get_features(self, frames: MatchedFrames) -> Stack:
        """Cache the decoder's features: a frame with moving objects needs them for its mask and for its depth."""
        decoder = self.sharpener.decoder
        assert decoder is not None
        if self._cached_features is None or self._cached_features[0] is not frames.chain:
            grids = frames.inpaint_images().map(lambda image: decoder.compute_features(image, MOVING_FRAME_PIXELS))
            self._cached_features = frames.chain, CachedStack(grids, np.float16)
        return self._cached_features[1]


def _restrict_to_segment(frame_indices: Indices, segment: range) -> Indices:
    return frame_indices[slice(*np.searchsorted(frame_indices, (segment.start, segment.stop)))]
