"""The accuracy that test-time search gains on wide-baseline pairs."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ugg4d import Observation
from ugg4d.data import Clip, open_dataset
from ugg4d.evaluation.metrics import Metrics
from ugg4d.evaluation.report_rendering import format_table
from ugg4d.evaluation.tasks import DepthTask, PoseTask, Prediction
from ugg4d.evaluation.ugg_method import compute_expected_errors
from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.geometry.poses import compute_rotation_angle
from ugg4d.model.loading import load_model
from ugg4d.model.model import Model
from ugg4d.options import ReconstructOptions
from ugg4d.progress import Progress
from ugg4d.reconstruction.job import reconstruct
from ugg4d.runtime.stack import Stack
from ugg4d.sampling.schedule import Schedule
from ugg4d.sampling.window import Window
from ugg4d.search.pruning import plan_rounds
from ugg4d.search.ranking import Ranking, rank_candidates
from ugg4d.search.selection import Selection
from ugg4d.search.verifier import VERIFIERS, VerifierInputs

SAMPLE_COUNT = 16
MAIN_METRICS = {"pose": "tae", "depth": "absrel"}


def select_wide_pairs(clip: Clip, tuning: bool) -> list[tuple[int, int]]:
    """Return the clip's first, middle and last pair or, for `tuning`, two of the others."""
    gap, pairs = max(1, round(len(clip) / 3)), []
    for first in range(len(clip) - gap):
        angles = compute_rotation_angle(clip.c2w[first, :3, :3].T @ clip.c2w[first : first + gap + 1, :3, :3])
        pairs.append((first, first + next((step for step, angle in enumerate(angles) if angle >= 30), gap)))
    held_out = sorted({pairs[index] for index in np.linspace(0, len(pairs) - 1, 3).round().astype(int)})
    others = [pair for pair in pairs if pair not in held_out]
    return sorted({others[len(others) * k // 4] for k in (1, 3) if others}) if tuning else held_out


def load_step_estimates(window: Window, cache: Path) -> list[list[Selection]]:
    """Return every candidate's estimate after each step, computing `cache` if needed. The last are the samples."""
    if not cache.exists():
        samplers, steps = [window.create_sampler([index]) for index in range(SAMPLE_COUNT)], []
        for _ in range(window.settings.steps):
            for sampler in samplers:
                sampler.step()
            steps.append([window.to_samples(sampler.estimate, [n])[0] for n, sampler in enumerate(samplers)])
        names = ("c2w", "intrinsics", "depth")
        arrays = {name: np.array([[getattr(sample, name) for sample in step] for step in steps]) for name in names}
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cache, **arrays | {"depth": arrays["depth"].astype(np.float16)})
    with np.load(cache) as file:
        steps = zip(file["c2w"], file["intrinsics"], file["depth"].astype(np.float32), strict=True)
        return [list(map(Selection, *step)) for step in steps]


def combine_winners(candidates: list[Selection], ranking: Ranking) -> Selection:
    cameras, depth = candidates[ranking.get_winner("pose")], candidates[ranking.get_winner("depth")].depth
    return Selection(cameras.c2w, cameras.intrinsics, depth * compute_depth_ratio(depth, cameras.depth))


def score_pair(model: Model, clip: Clip, seed: int, cache: Path, refine: bool) -> Iterator[tuple[str, Metrics]]:
    window = Window(model, Observation(clip.frames), ReconstructOptions(samples=SAMPLE_COUNT, seed=seed))
    tasks = [PoseTask(clip, sparse=True)]
    if clip.depth is not None:
        tasks.append(DepthTask(clip.load_into_memory(), window.view, None, 70.0, shift=True))

    def score(c2w: np.ndarray, depth: np.ndarray | Stack) -> Metrics:
        return {k: v for task in tasks for k, v in task.score(Prediction(c2w, Stack.wrap(depth))).items()}

    steps = load_step_estimates(window, cache)
    one_step, samples = steps[0][0], steps[-1]
    sample_metrics = [score(sample.c2w, sample.depth) for sample in samples]
    errors = {name: np.array([metrics[name] for metrics in sample_metrics]) for name in sample_metrics[0]}

    def score_selection(scores: dict[str, np.ndarray], count: int) -> Metrics:
        """An abstention counts as the average candidate."""
        subjects = {name: "pose" if name in ("tae", "rpe_r") else "depth" for name in errors}
        return {
            name: compute_expected_errors(errors[name], scores[subject])[count - 1]
            if subject in scores
            else errors[name].mean()
            for name, subject in subjects.items()
        }

    inputs = VerifierInputs(window.flows, [0, 1], clip.image_size)
    robust = VERIFIERS["robust"](inputs)
    survivors = list(range(SAMPLE_COUNT))
    for step_count, count in plan_rounds(Schedule.from_settings(window.settings), SAMPLE_COUNT).items():
        if (early := rank_candidates(robust, [steps[step_count - 1][n] for n in survivors])).scores:
            survivors = [survivors[index] for index in early.select_best(count)]
    finalists = [samples[n] for n in survivors]
    pruned = combine_winners(finalists, rank_candidates(robust, finalists))
    ranking = rank_candidates(VERIFIERS["robust"](inputs), samples)

    yield "one step", score(one_step.c2w, one_step.depth)
    yield "average candidate", score_selection({}, 1)
    yield (
        "paper's verifier, 16",
        score_selection(rank_candidates(VERIFIERS["paper"](inputs), samples).scores, SAMPLE_COUNT),
    )
    for count in (2, 4, 8, SAMPLE_COUNT):
        yield f"robust verifier, {count}", score_selection(ranking.scores, count)
    yield "robust verifier, 16, pruned", score(pruned.c2w, pruned.depth)
    oracle_scores = {subject: errors[name] for subject, name in MAIN_METRICS.items() if name in errors}
    yield "oracle, 16", score_selection(oracle_scores, SAMPLE_COUNT)
    for name, selection in (("one step", one_step), ("robust verifier, 16", combine_winners(samples, ranking)))[
        : 2 * refine
    ]:
        scene = reconstruct(
            lambda: model, window.observation, ReconstructOptions(), Progress(), lambda _, c=selection: c
        )
        yield f"{name}, refined", score(scene.c2w, scene.maps.depth)


def score_search(
    clips: Path, /, cache: Path = Path("search-cache"), refine: bool = False, tuning: bool = False
) -> None:
    """Score each selection method on the same candidates, which are kept in --cache, for wide-baseline pairs.

    A pair's frames are a third of the clip or 30 degrees apart, whichever is less. --refine adds rows for
    refinement. --tuning selects the pairs that the settings were tuned on.
    """
    model, rows = load_model("nano"), defaultdict(list)
    for clip in open_dataset(clips):
        if clip.c2w is None or clip.translates is False:
            continue
        for first, last in select_wide_pairs(clip, tuning):
            cache_file = cache / f"{clip.name}_{first}_{last}.npz"
            results = dict(score_pair(model, clip.take([first, last]), first, cache_file, refine))
            print(cache_file.stem, *(f"{metrics['tae']:.1f}" for metrics in results.values()), flush=True)
            for name, metrics in results.items():
                rows[name].append(metrics)

    def get_values(row: str, name: str) -> list[float]:
        return [metrics[name] for metrics in rows[row] if name in metrics]

    start, best = (np.mean(get_values(row, "tae")) for row in ("average candidate", "oracle, 16"))
    table = [["", "tAE °", "gap closed", "median tAE °", "RPEr °", "AbsRel"]]
    for row in rows:
        tae, rotation, absrel = (np.mean(get_values(row, name) or np.nan) for name in ("tae", "rpe_r", "absrel"))
        closed, median = (start - tae) / (start - best), np.median(get_values(row, "tae"))
        table.append([row, f"{tae:.1f}", f"{closed:.0%}", f"{median:.1f}", f"{rotation:.1f}", f"{absrel:.3f}"])
    print(f"{len(rows['one step'])} pairs, {len(get_values('one step', 'absrel'))} with depth")
    print(format_table(table))
