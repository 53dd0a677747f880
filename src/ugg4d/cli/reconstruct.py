"""`ugg4d reconstruct`."""

import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import tyro

from ugg4d.cli.console import ModelFlags, display_progress, print_summary, save_result
from ugg4d.findings import Verdict
from ugg4d.options import InputOptions, ReconstructOptions
from ugg4d.runtime import distributed
from ugg4d.runtime.errors import UserError, describe_error, explain_full_disk
from ugg4d.runtime.workload import scale_workload

if TYPE_CHECKING:
    from ugg4d.pipeline import Pipeline

type Source = Path | list[Path]

_NO_RESULT = "no result"


@dataclass(frozen=True)
class Command:
    """Estimate a camera and a depth map for every frame, and write a point cloud and a preview."""

    inputs: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="INPUT...")]
    """Videos or directories, each a separate scene; or images, which together form one scene."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"], metavar="DIR")] = Path("out")
    """The result directory. Several scenes go to DIR/<name>/, and completed ones are skipped."""
    cameras: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Known poses, intrinsics or both, for all frames or some."""
    depth: Path | None = None
    """Known depth: a file, or a directory of files."""
    masks: Path | None = None
    """Masks whose black pixels are excluded: one image for all frames, or a directory of images."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace an earlier result."""
    reading: InputOptions = field(default_factory=InputOptions)
    loading: ModelFlags = field(default_factory=ModelFlags)
    solving: ReconstructOptions = field(default_factory=ReconstructOptions)
    unused_flags: ClassVar = ("text_guidance", "text_encoder")  # this command takes no prompt

    def run(self) -> None:
        start = time.perf_counter()
        from ugg4d.io.atomic import check_destination
        from ugg4d.io.files import expand_home, require_existing_path
        from ugg4d.io.inputs import split_scenes

        sources, output = split_scenes(self.inputs), expand_home(self.output)
        if len(sources) > 1:
            if self.cameras or self.depth:
                raise UserError(f"--cameras and --depth describe one scene, but {len(sources)} were given")
            if self.masks and require_existing_path(self.masks).is_dir():
                raise UserError(f"a --masks directory describes one scene, but {len(sources)} were given")
            self._run_batch({output / name: source for name, source in sources.items()})
            return
        for path in self.inputs:
            require_existing_path(path)
        if distributed.get_rank() == 0:
            check_destination(output, self.overwrite)
        # Under torchrun a single scene's candidates are sharded across ranks.
        with distributed.run_in_lockstep():
            self._run_scene(self.loading.start_loading(), next(iter(sources.values())), output, start)

    def _run_scene(self, pipeline: "Pipeline", source: Source, directory: Path, start: float) -> Verdict | None:
        with display_progress() as progress:
            input_paths: dict[str, Any] = {"cameras": self.cameras, "depth": self.depth, "masks": self.masks}
            scene = pipeline.reconstruct(source, progress=progress, **input_paths, **self._get_options())
            if distributed.is_lockstep() and distributed.get_rank():
                return scene.verdict
            save_result(scene, directory, self.overwrite, progress)
        print_summary(scene, directory, time.perf_counter() - start)
        return scene.verdict

    def _run_batch(self, sources: dict[Path, Source]) -> None:
        """Reconstruct each source into its directory. Under torchrun the scenes are sharded across ranks."""
        from ugg4d.cli.batch import compute_job_fingerprint, load_completed_result, mark_done
        from ugg4d.io.atomic import check_destination

        pipeline = self.loading.start_loading()
        model = {"model": pipeline.model.fingerprint}
        settings = self._get_options() | self.loading.get_result_settings() | model

        def run_job(directory: Path, source: Source) -> str | None:
            """Return the scene's verdict, or `_NO_RESULT` after an error."""
            start = time.perf_counter()
            try:
                with explain_full_disk(directory):
                    fingerprint = compute_job_fingerprint(source, settings, self.masks)
                    if not self.overwrite and (completed := load_completed_result(directory, fingerprint)):
                        print(f"{directory}: already done")
                        return completed.verdict
                    check_destination(directory, self.overwrite)
                    verdict = self._run_scene(pipeline, source, directory, start)
                    mark_done(directory, fingerprint)
            except (ImportError, BrokenPipeError):
                raise
            except Exception as error:  # one scene's failure must not stop the batch
                print(f"ugg4d: {directory.name} failed: {describe_error(error)}", file=sys.stderr)
                return _NO_RESULT
            return verdict

        # torchrun stops every rank as soon as one exits with an error, so they wait for each other first.
        jobs = distributed.shard_items(list(sources.items()))
        with scale_workload(len(jobs)):
            results = distributed.gather_results(run_job(*job) for job in jobs)
        outcomes = {directory.name: outcome for directory, outcome in zip(sources, results, strict=True)}
        suspect = [f"{name} ({outcome})" for name, outcome in outcomes.items() if outcome in ("doubtful", "failed")]
        if suspect and distributed.get_rank() == 0:
            print(f"{len(suspect)} of {len(sources)} results are not good: {', '.join(suspect)}")
        if failed := [name for name, outcome in outcomes.items() if outcome == _NO_RESULT]:
            raise UserError(f"{len(failed)} of {len(sources)} scenes failed: {', '.join(failed)}")

    def _get_options(self) -> dict[str, Any]:
        return asdict(self.reading) | asdict(self.solving)
