"""The Python API: a loaded model and the jobs that it runs."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any, get_type_hints

from ugg4d.observation import Observation
from ugg4d.options import (
    CameraMove,
    GenerateOptions,
    GeometryOptions,
    InputOptions,
    LoadOptions,
    ReconstructOptions,
    VideoPath,
    check_keywords,
)
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError
from ugg4d.scene import Scene

if TYPE_CHECKING:
    from ugg4d.model.model import Model


class Pipeline:
    def __init__(self, model: "Future[Model]") -> None:
        self._model = model

    @staticmethod
    def load(model: str | Path = "nano", *, wait: bool = True, **options: Any) -> "Pipeline":
        """Load nano, release, or a model by path. The keywords are those of `LoadOptions`.

        With `wait=False` it loads in the background while the first job reads its frames and
        computes flow, and any error is raised by that job.
        """
        check_keywords(options, LoadOptions)
        load_options = LoadOptions(**options)
        future: Future[Model] = Future()

        def load_in_background() -> None:
            try:
                from ugg4d.model.loading import load_model

                future.set_result(load_model(model, load_options))
            except Exception as error:
                future.set_exception(error)

        Thread(target=load_in_background, daemon=True).start()
        if wait:
            future.result()
        return Pipeline(future)

    @property
    def model(self) -> "Model":
        return self._model.result()

    def reconstruct(
        self,
        source: Any,
        *,
        cameras: Any = None,
        depth: Any = None,
        masks: Any = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Scene:
        """Estimate a camera and a depth map for each frame of a video, a directory, or a list of images or arrays.

        Known `cameras` and `depth` constrain the result, set its world frame and units, and are returned unchanged.
        Black pixels of `masks`, one for all frames or one each, are excluded. The other keywords are those of
        `ReconstructOptions` and `InputOptions`.
        """
        from ugg4d.io.inputs import read_observation
        from ugg4d.reconstruction.job import reconstruct

        check_keywords(options, InputOptions, ReconstructOptions)
        input_options, job_options = _build_options(InputOptions, options), _build_options(ReconstructOptions, options)
        progress = progress or Progress()
        observation = read_observation(
            source, cameras=cameras, depth=depth, masks=masks, options=input_options, progress=progress
        )
        scene = reconstruct(self._model.result, observation, job_options, progress)
        if not (observation.is_video and observation.source):
            return scene
        from ugg4d.io.media.audio import read_audio

        return replace(scene, audio=read_audio(Path(observation.source), scene.timestamps))

    def generate(
        self,
        first: Any = None,
        last: Any = None,
        *,
        path: CameraMove | VideoPath | None = None,
        cameras: Any = None,
        depth: Any = None,
        prompt: str | None = None,
        frames: int | None = None,
        start: float | None = None,
        end: float | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Scene:
        """Generate a clip with depth and cameras from any of: its end images, a path, depth and a prompt.

        `first` may also be a video, from `start` to `end` seconds, a set of photos, a result or a `Scene`, which is
        then rendered again. `path` names a camera move. `cameras` has one camera per frame, or is keyframes if `frames`
        is another count. `depth` is a whole video, or one map for `first`. The other keywords are those of
        `GenerateOptions` and `GeometryOptions`.
        """
        from ugg4d.generation.inputs import check_path, load_result, read_generation_inputs, read_result_scene_depth
        from ugg4d.io.media.frame_source import read_frame_source

        check_keywords(options, GeometryOptions, GenerateOptions)
        check_path(path, cameras)
        input_options, job_options = _build_options(GeometryOptions, options), _build_options(GenerateOptions, options)
        progress, trim = progress or Progress(), InputOptions(start=start, end=end)
        result = load_result(first)
        if trim.selects_frames and (result is not None or first is None):
            raise UserError("--start and --end select part of a video, but none was given")
        if result is None and first is not None:
            first = read_frame_source(first, trim, progress)
        if result is not None or (first is not None and len(first) > 1):
            from ugg4d.generation.scene_job import generate_from_scene

            inputs = {"last": last, "prompt": prompt or None, "depth": None if result is None else depth}
            settings = _select_keywords(ReconstructOptions, options)
            if depth is not None:
                settings |= {"depth": depth, "depth_unit": input_options.depth_unit, "metric": input_options.metric}
            solve = (
                partial(self.reconstruct, first, progress=progress, **settings) if result is None else lambda: result
            )
            return generate_from_scene(solve, path, cameras, frames, inputs, job_options, input_options, progress)
        if job_options.scene_depth is None:
            job_options = replace(job_options, scene_depth=read_result_scene_depth(cameras))
        observation = read_generation_inputs(
            first, last, path=path, cameras=cameras, depth=depth, prompt=prompt, frames=frames, options=input_options
        )
        return self._generate(observation, job_options, progress, path)

    def complete(self, observation: Observation, *, progress: Progress | None = None, **options: Any) -> Scene:
        """Estimate or generate whatever `observation` lacks.

        The keywords are those of `ReconstructOptions` if it has every frame, else of `GenerateOptions`.
        """
        if not observation.has_frame.all():
            check_keywords(options, GenerateOptions)
            return self._generate(observation, GenerateOptions(**options), progress or Progress())
        from ugg4d.reconstruction.job import reconstruct

        check_keywords(options, ReconstructOptions)
        return reconstruct(self._model.result, observation, ReconstructOptions(**options), progress or Progress())

    def _generate(
        self, observation: Observation, options: GenerateOptions, progress: Progress, move: str | None = None
    ) -> Scene:
        with progress.stage("loading the model"):
            model = self._model.result()
        from ugg4d.generation.job import generate
        from ugg4d.reconstruction.job import reconstruct

        solve = partial(reconstruct, self._model.result, progress=progress)
        return generate(model, solve, observation, options, progress, move)


def _build_options[Options](option_class: type[Options], keywords: dict[str, Any]) -> Options:
    return option_class(**_select_keywords(option_class, keywords))


def _select_keywords(option_class: type, keywords: dict[str, Any]) -> dict[str, Any]:
    names = get_type_hints(option_class)
    return {name: value for name, value in keywords.items() if name in names}
