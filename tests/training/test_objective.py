from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.tiny_release import GOLDEN_DIRECTORY, TINY_CHECKPOINT
from ugg4d.data.layout import PATTERNS
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.poses import invert_poses, make_poses, scale_translation, to_rotation_matrix
from ugg4d.model.model_directory import NANO_DIRECTORY, read_config
from ugg4d.model.patch_codec import PatchCodec
from ugg4d.model.torch_loading import open_model
from ugg4d.sampling.tasks import get_task_name
from ugg4d.training.config import LossWeights, Objective, TrainConfig
from ugg4d.training.config_loading import load_recipe
from ugg4d.training.distributed import ProcessGroup
from ugg4d.training.network import build_network
from ugg4d.training.objective import Batch, Loss, compute_edge_error, compute_noise_levels, sample_timesteps
from ugg4d.training.patterns import PAPER_PATTERN_WEIGHTS, Pattern, sample_pattern
from ugg4d.training.reprojection_loss import compute_reprojection_error

CPU = torch.device("cpu")
ALL_STREAMS = {"rgb": True, "ray": True, "depth": True}
NANO_CONFIG = read_config(NANO_DIRECTORY)


def test_loss_matches_golden_values():
    golden = {name: torch.tensor(array) for name, array in np.load(GOLDEN_DIRECTORY / "loss.npz").items()}

    def split_streams(packed):
        rgb, direction, moment, depth = packed.chunk(4, 2)
        return {"rgb": rgb, "ray": torch.cat([direction[:, :12], moment[:, :12]], 1), "depth": depth}

    rgb, ray, _, depth = golden["u"].chunk(4, 1)
    present = {
        "rgb": torch.ones(3, dtype=torch.bool),
        "ray": golden["has_rays"],
        "depth": golden["has_depth"],
    }
    levels = compute_noise_levels({"rgb": rgb, "ray": ray, "depth": depth}, present, Objective().shift)
    batch = Batch(split_streams(golden["clean"]), split_streams(golden["noise"]), levels, present)
    model, weights, _ = open_model(TINY_CHECKPOINT)
    network = build_network(model.transformer, weights, TrainConfig(), ProcessGroup(CPU))
    loss = Loss(Objective(), model.transformer, None)

    terms = loss.sum_terms(batch, network(batch.noised, levels)) / loss.count_clips(batch)

    timesteps = 1000 * torch.cat(list(levels.values()), 1)
    torch.testing.assert_close(timesteps, golden["timesteps"], atol=1e-3, rtol=0)
    torch.testing.assert_close(terms, golden["terms"], atol=1e-4, rtol=0)
    total = terms @ torch.tensor(list(loss.weights.values()))
    torch.testing.assert_close(total, golden["total"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("present", "allowed", "expected"),
    [
        (ALL_STREAMS, PATTERNS, list(PAPER_PATTERN_WEIGHTS)),
        (ALL_STREAMS, ["P2", "P3"], ["ends+cameras", "first+cameras"]),
        (ALL_STREAMS | {"ray": False}, PATTERNS, ["first", "all", "first+depth"]),
        ({"rgb": True, "ray": False, "depth": False}, PATTERNS, ["first"]),
    ],
)
def test_pattern_weights_are_renormalised_over_applicable_patterns(present, allowed, expected):
    rng = np.random.default_rng(0)
    counts = Counter(sample_pattern(rng, PAPER_PATTERN_WEIGHTS, present, allowed).name for _ in range(1500))
    total = sum(PAPER_PATTERN_WEIGHTS[name] for name in expected)
    fractions = {name: count / 1500 for name, count in counts.items()}
    assert fractions == pytest.approx({name: PAPER_PATTERN_WEIGHTS[name] / total for name in expected}, abs=0.03)


def test_pattern_names_match_inference_task_names():
    for name in load_recipe("nano").objective.patterns:
        observed = Pattern.from_name(name).sample_observed_masks(np.random.default_rng(0), 9)
        assert get_task_name(*observed.values()) == name


def test_context_and_targets_have_separate_noise():
    rng = np.random.default_rng(0)
    observed = Pattern.from_name("first+cameras").sample_observed_masks(rng, 3)
    times = np.array([np.hstack(list(sample_timesteps(rng, observed, Objective()).values())) for _ in range(1000)])
    context, targets = times[:, [0, 3, 4, 5]], times[:, [1, 2, 6, 7, 8]]
    assert not np.ptp(context, axis=1).any() and not np.ptp(targets, axis=1).any()
    assert [(context == 0).mean(), context.mean(), targets.mean()] == pytest.approx([0.5, 0.25, 0.5], abs=0.04)


def test_clean_latent_loss_is_clamped_at_level_floor_and_ignores_depth_holes():
    clean = {name: torch.zeros(1, s.channels, 2, 28, 28) for name, s in NANO_CONFIG.transformer.streams.items()}
    depth_weight = torch.ones(1, 1, 2, 28, 28)
    depth_weight[..., :9] = 0
    levels = dict.fromkeys(clean, torch.tensor([[0.8, 0.1]]))
    batch = Batch(clean, clean, levels, dict.fromkeys(clean, torch.tensor([True])), depth_weight=depth_weight)
    outputs = {name: x + 1 for name, x in clean.items()}
    outputs["depth"] += 50 * (1 - depth_weight)
    objective = Objective(weights=LossWeights(edges=1), level_floor=0.4)

    terms = Loss(objective, NANO_CONFIG.transformer, None).sum_terms(batch, outputs)

    assert terms.tolist() == pytest.approx([(0.8**-2 + 0.4**-2) / 2] * 4 + [0])


def test_edge_error_is_higher_at_patch_borders():
    def compute_cost(column):
        return compute_edge_error((torch.arange(56) >= column).float().expand(1, 1, 1, 56, 56), None, 14).item()

    assert compute_cost(21) == pytest.approx(1 / 55 + 4 / 52)
    assert compute_cost(28) - compute_cost(21) == pytest.approx(1 / 3)


def test_reprojection_error_penalises_only_inconsistent_depth_and_cameras():
    size = (168, 112)
    clip, codec = procedural_clip(0, frames=3, size=size, amount=0.3), PatchCodec(NANO_CONFIG.codec, CPU)
    c2w = scale_translation(invert_poses(clip.c2w[0]) @ clip.c2w, 1 / 4)

    def encode_latents(depth_scale=1.0, poses=c2w):
        rays = codec.encode_cameras(codec.to_device(poses)[None], codec.to_device(clip.intrinsics)[None], size)
        return {"ray": rays, "depth": codec.encode_depth(codec.to_device(clip.depth)[None] / 4 * depth_scale)}

    def compute_error(estimate):
        return compute_reprojection_error(codec, estimate, encode_latents(), codec.to_device(c2w[None, :, :3, 2]))

    transformed_poses = make_poses(to_rotation_matrix([0.2, 0.4, 0]), np.ones(3)) @ scale_translation(c2w, 2)
    doubled_depth = {name: x.requires_grad_() for name, x in encode_latents(2).items()}
    assert compute_error(encode_latents()) < 1e-7
    assert compute_error(encode_latents(2, transformed_poses)) < 1e-2 * compute_error(doubled_depth)
    gradients = dict(
        zip(doubled_depth, torch.autograd.grad(compute_error(doubled_depth), list(doubled_depth.values())), strict=True)
    )
    assert gradients["depth"].sum() < 0 and gradients["ray"].any()  # smaller depth has a higher encoded value
    assert compute_error({name: torch.zeros_like(x) for name, x in doubled_depth.items()}).isfinite()


def test_loss_term_without_clips_is_zero():
    clean = {name: torch.ones(1, s.channels, 2, 28, 28) for name, s in NANO_CONFIG.transformer.streams.items()}
    present = {name: torch.tensor([name == "rgb"]) for name in clean}
    batch = Batch(clean, clean, dict.fromkeys(clean, torch.ones(1, 2)), present)
    loss = Loss(replace(Objective(), root=True), NANO_CONFIG.transformer, None)
    assert loss.count_clips(batch).tolist() == [1, 0, 0, 0]
    assert loss.sum_terms(batch, {name: 3 * x for name, x in clean.items()}).tolist() == pytest.approx([2, 0, 0, 0])
