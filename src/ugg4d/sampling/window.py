"""One window of an observation, encoded once and sampled any number of times."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import batched

import numpy as np

from ugg4d.findings import Finding
from ugg4d.geometry.poses import invert_poses, scale_translation
from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.matching.flow_estimators import FlowEstimator, load_flow_estimator
from ugg4d.matching.pair_flows import PairFlows
from ugg4d.model.guide_features import compute_guide_features, compute_guide_flow
from ugg4d.model.latents import Guide, Latents, NoiseLevels, estimate_clean_latent
from ugg4d.model.model import Forward, Model
from ugg4d.observation import Observation
from ugg4d.options import SamplingOptions
from ugg4d.runtime import distributed
from ugg4d.runtime.array_types import Flags
from ugg4d.runtime.arrays import HOST, Array, Device, as_array, get_device_namespace, get_namespace, to_numpy
from ugg4d.runtime.errors import explain_out_of_memory
from ugg4d.runtime.subsampling import find_nearest_known
from ugg4d.runtime.workload import get_workload_factor
from ugg4d.sampling.noise import SeededNoise
from ugg4d.sampling.sample import DecodingContext, Sample
from ugg4d.sampling.sampler import Context, Sampler
from ugg4d.sampling.tasks import get_task_name, resolve_settings

_MAX_BATCH_ACTIVATIONS = 2**24  # per layer; larger batches of candidates are no faster on a GPU


class Window[Options: SamplingOptions]:
    """A frame's camera conditions the model only if both its pose and its intrinsics are known.

    Args:
        observation: No longer than the model's window.
        index: The window's index in its clip, which seeds its noise.
        scene_depth: An estimate of the first frame's median depth, in the units of the given poses.
        flows: Precomputed DIS flow between the observed frames.
        observed_only: Whether depth is needed only for the observed frames. Other frames' depth may then be 0.
        fill_holes: Whether holes in given depth take the nearest known depth. Otherwise they are encoded as sky.
    """

    @explain_out_of_memory()
    def __init__(
        self,
        model: Model,
        observation: Observation,
        options: Options,
        *,
        index: int = 0,
        scene_depth: float | None = None,
        flows: PairFlows | None = None,
        observed_only: bool = False,
        fill_holes: bool = True,
    ) -> None:
        self.model, self.observation, self.options, self.index = model, observation, options, index
        codec, inference = model.codec, model.config.inference
        self.view = codec.get_viewport(observation.image_size or codec.config.size, options.whole_frame)
        self._given_flows, self._fill_holes = flows, fill_holes

        # Pad by repeating the penultimate frame, so that the last frame stays in the last slot.
        length = observation.length
        padding = codec.round_frame_count(length) - length
        clip = observation.take([*range(length - 1), *[max(length - 2, 0)] * padding, length - 1])
        flags = {"rgb": clip.has_frame, "ray": clip.has_pose & clip.has_intrinsics, "depth": clip.has_depth}
        slots = codec.get_slots(clip.length)
        known = {name: np.array([flag[slot].all() for slot in slots]) for name, flag in flags.items()}
        self.task = get_task_name(flags["rgb"], flags["ray"], flags["depth"])
        self.settings = resolve_settings(inference, self.task, options, bool(clip.prompt))

        rgb = self._prepare_frames(clip)
        latents, unit = self._encode(clip, rgb, flags["ray"], known, scene_depth)
        self.context = Context(latents, {name: codec.to_device(mask) > 0 for name, mask in known.items()})
        positions = [*range(length - 1), clip.length - 1]
        endpoints_only = observed_only and not flags["rgb"][1:-1].any()
        self._decoding = DecodingContext(codec, self.view, observation, options, positions, unit, endpoints_only)
        self._guide = self._build_guide(rgb, flags["rgb"], padded=padding > 0)

    @property
    def findings(self) -> list[Finding]:
        name, findings = self.model.config.name, []
        if self.task not in self.model.config.inference.trained_tasks:
            message = f"{name} was never trained on this combination of known inputs ({self.task})"
            findings.append(Finding("untrained-task", f"{message}: give other inputs, or use another --model"))
        if self.view.coverage < 1 and self.observation.frames:
            message = (
                f"{name} uses only the centre crop, as in training: {self.view.coverage:.0%} of the "
                "frame; the rest is marked unknown (--whole-frame uses the full frame)"
            )
            findings.append(Finding("centre-crop", message))
        return findings

    @property
    def flow_estimator(self) -> FlowEstimator:
        return load_flow_estimator(self.model.config.inference.flow, self.model.device)

    @cached_property
    def flows(self) -> PairFlows:
        """Optical flow from the configured estimator, computed on demand, for scoring candidates."""
        if self._given_flows is not None and self.model.config.inference.flow == "dis":
            return self._given_flows
        return PairFlows.from_estimator(self.observation.frames, self.view.image_size, self.flow_estimator)

    def draw_samples(self, candidates: Iterable[int] | None = None) -> Iterator[Sample]:
        """Yield a sample for each index in `candidates`, by default `range(settings.samples)`."""
        indices = list(range(self.settings.samples) if candidates is None else candidates)
        if not distributed.is_lockstep() or len(indices) == 1:
            yield from self._draw_locally(indices)
            return
        local_samples = self._draw_locally(distributed.shard_items(indices))
        local_latents = (move_latents(sample.latents, HOST) for sample in local_samples)
        for index, latents in zip(indices, distributed.gather_results(local_latents), strict=True):
            yield from self.to_samples(move_latents(latents, self.model.device), [index])

    def create_sampler(self, candidates: Iterable[int]) -> Sampler:
        noises = [SeededNoise(self.options.seed, self.index, candidate) for candidate in candidates]
        return Sampler(self.denoise, self.context, self.settings, noises, batch_guidance=self.model.batches_guidance)

    def to_samples(self, latents: Latents, candidates: Iterable[int]) -> list[Sample]:
        """Split a batch of final or intermediate `latents` into one sample per candidate."""
        return [
            Sample(candidate, {name: x[row : row + 1] for name, x in latents.items()}, self._decoding)
            for row, candidate in enumerate(candidates)
        ]

    def _draw_locally(self, candidates: Iterable[int]) -> Iterator[Sample]:
        for batch in batched(candidates, self.batch_size):
            yield from self.to_samples(self.create_sampler(batch).run(), batch)

    @property
    def batch_size(self) -> int:
        if str(self.model.device) == "cpu":
            return 1
        network = self.model.config.transformer
        token_count = sum(
            math.prod(x.shape[2:]) // network.streams[name].patch ** 2 for name, x in self.context.latents.items()
        )
        return max(1, _MAX_BATCH_ACTIVATIONS // (token_count * network.width))

    def _create_zeros(self, *shape: int) -> Array:
        xp = get_device_namespace(self.model.device)
        return xp.zeros(shape, dtype=xp.float32, device=self.model.device)

    def _prepare_frames(self, clip: Observation) -> Array:
        rgb = self._create_zeros(clip.length, 3, *self.view.size[::-1])
        for frame, image in clip.frames.items():
            rgb[frame] = self.model.codec.prepare_image(image, self.view)
        return rgb[None]

    def _encode(
        self, clip: Observation, rgb: Array, has_camera: Flags, known: dict[str, Flags], scene_depth: float | None
    ) -> tuple[Latents, float]:
        """Return the latents and the length unit. Streams without a known slot stay zero."""
        codec, view = self.model.codec, self.view
        shapes = codec.get_latent_shapes(clip.length, view.size)
        latents = {name: self._create_zeros(1, *shape) for name, shape in shapes.items()}
        depth = cameras = None
        if known["depth"].any():
            fill = fill_depth_holes if self._fill_holes else np.asarray
            maps = {frame: codec.prepare_depth(fill(map_), view) for frame, map_ in clip.depth.items()}
            depth = get_namespace(rgb).stack([maps[frame] for frame in find_nearest_known(clip.has_depth)])
        if known["ray"].any():
            nearest_indices = find_nearest_known(has_camera)
            c2w = invert_poses(clip.c2w[nearest_indices[0]]) @ clip.c2w[nearest_indices]
            cameras = (codec.to_device(c2w), codec.to_device(view.from_frame @ clip.intrinsics[nearest_indices]))
        unit = codec.compute_length_unit(depth, cameras, view.size, scene_depth)
        if known["rgb"].any():
            slots, frames = _select_required_slots(known["rgb"], codec.get_slots(clip.length))
            latents["rgb"][:, :, slots] = codec.encode_rgb(rgb[:, frames])
        if depth is not None:
            slots, frames = _select_required_slots(known["depth"], codec.get_slots(clip.length))
            latents["depth"][:, :, slots] = codec.encode_depth(depth[None, frames] / unit)
        if cameras is not None:
            scaled = codec.to_device(scale_translation(c2w, 1 / unit))
            latents["ray"] = codec.encode_cameras(scaled[None], cameras[1][None], view.size)
        return latents, unit

    def _build_guide(self, rgb: Array, has_frame: Flags, padded: bool) -> Guide | None:
        if not self.model.config.transformer.guide_features:
            return None
        to_device, flow = self.model.codec.to_device, None
        if has_frame.all() and not padded:
            flow = to_device(compute_guide_flow(self._given_flows or self.flows, len(has_frame), self.view.size))[None]
        features = compute_guide_features(rgb, to_device(has_frame[None]) > 0, flow, self.model.dino)
        return Guide(features, to_device(np.array([self.view.extent])))

    @explain_out_of_memory()
    def _prepare_forward(self, prompt: str | None) -> Forward:
        text = None if prompt is None else self.model.encode_prompt(prompt)
        rank_count = distributed.get_world_size() if distributed.is_lockstep() else 1
        step_count = math.ceil(self.settings.samples / rank_count) * self.settings.steps
        call_count = step_count * self.settings.calls_per_step * get_workload_factor()
        return self.model.runner.prepare(self.context.latents, text, self._guide, call_count)

    @cached_property
    def _forward(self) -> Forward:
        return self._prepare_forward(self.observation.prompt or None)

    @cached_property
    def _unprompted_forward(self) -> Forward:
        # Text guidance uses the embedding of the empty string, which differs from having no text.
        return self._prepare_forward("")

    def denoise(self, latents: Latents, levels: NoiseLevels, sigma: float, *, prompted: bool = True) -> Latents:
        """Implement the sampler's `Denoiser` protocol with the model."""
        forward = self._forward if prompted else self._unprompted_forward
        outputs = forward(latents, levels, self.context.generated_streams)
        network = self.model.config.transformer
        return {name: estimate_clean_latent(network, latents[name], x, sigma) for name, x in outputs.items()}


def move_latents(latents: Latents, device: Device) -> Latents:
    return {name: as_array(to_numpy(latent), device) for name, latent in latents.items()}


def _select_required_slots(known: Flags, slots: list[range]) -> tuple[list[int], list[int]]:
    """Return the slots and frames of the shortest clip that gives the same latents for the `known` slots.

    The encoder is causal: a slot depends on no later frame, and the last slot only on the last frame.
    """
    selected = [*range(np.flatnonzero(known[:-1]).max(initial=0) + 1), len(slots) - 1]
    return selected, [frame for slot in selected for frame in slots[slot]]
