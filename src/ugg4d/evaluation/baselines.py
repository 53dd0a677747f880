"""Third-party baselines, run through their own libraries."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ugg4d.evaluation.method import MethodScores
from ugg4d.evaluation.tasks import Prediction, Task
from ugg4d.io.files import expand_home
from ugg4d.io.media.frame_files import encode_png
from ugg4d.options import EvaluateOptions
from ugg4d.runtime.array_types import Intrinsics, Poses
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import DiskBackedStack
from ugg4d.runtime.threads import WORKER_COUNT

_MAX_EXHAUSTIVE_IMAGES = 12
_TWO_VIEW_OPTIONS = {
    "min_model_size": 2,
    "triangulation": {"ignore_two_view_tracks": False},
    "mapper": {"init_min_num_inliers": 30, "init_min_tri_angle": 1.0, "init_max_forward_motion": 1.0},
}
"""For the incremental mapper, whose defaults reject most initial pairs. The global mapper needs three views."""


class Colmap:
    """COLMAP's global mapper on the CPU, with one pinhole camera of unknown focal length."""

    name = "COLMAP"

    def __init__(self, options: EvaluateOptions) -> None:
        try:
            import pycolmap
        except ModuleNotFoundError as error:
            raise UserError(
                "the COLMAP baseline needs pycolmap: try `pip install pycolmap`, which has no wheel for "
                "Linux on ARM, and may have none yet for the newest Python"
            ) from error

        self._seed, self._ordered = options.seed % 2**31, not options.unordered
        self.fingerprint: str | None = f"pycolmap {pycolmap.__version__}"

    def __call__(self, task: Task) -> MethodScores:
        with tempfile.TemporaryDirectory() as images:
            for index, frame in enumerate(task.clip.frames):
                Path(images, f"{index:06d}.png").write_bytes(encode_png(frame[..., ::-1]))
            c2w, _ = run_colmap(Path(images), self._seed, self._ordered)
        return MethodScores.from_prediction(self.name, task, Prediction(c2w=c2w))


def run_colmap(images: Path, seed: int = 0, ordered: bool = True) -> tuple[Poses, Intrinsics]:
    """Return a camera for each file in `images`, sorted by name. Images outside the largest model get NaN."""
    import pycolmap

    pycolmap.logging.minloglevel = pycolmap.logging.FATAL
    pycolmap.set_random_seed(seed)
    names = sorted(path.name for path in images.iterdir())
    cpu, threads = pycolmap.Device.cpu, {"num_threads": WORKER_COUNT}
    with tempfile.TemporaryDirectory() as workspace:
        database = Path(workspace, "features.db")
        camera = {"camera_mode": pycolmap.CameraMode.SINGLE, "reader_options": {"camera_model": "SIMPLE_PINHOLE"}}
        pycolmap.extract_features(database, images, extraction_options=threads, device=cpu, **camera)
        sequential = ordered and len(names) > _MAX_EXHAUSTIVE_IMAGES
        match = pycolmap.match_sequential if sequential else pycolmap.match_exhaustive
        match(database, threads, device=cpu)
        options: dict[str, object] = {**threads, "random_seed": seed}
        if len(names) == 2:
            models = pycolmap.incremental_mapping(database, images, workspace, options | _TWO_VIEW_OPTIONS).values()
        else:
            pycolmap.calibrate_view_graph(database)
            models = pycolmap.global_mapping(database, images, workspace, options).values()
    c2w, intrinsics = np.full((len(names), 4, 4), np.nan), np.full((len(names), 3, 3), np.nan)
    registered = [[model.image(image_id) for image_id in model.reg_image_ids()] for model in models]
    for image in max(registered, key=len, default=[]):
        frame = names.index(image.name)
        c2w[frame] = np.vstack([image.cam_from_world().inverse().matrix(), [0, 0, 0, 1]])
        intrinsics[frame] = image.camera.calibration_matrix()
    return c2w, intrinsics


class Marigold:
    """The diffusers pipeline, run per frame with the same initial noise."""

    name = "Marigold"

    def __init__(self, options: EvaluateOptions, device: str | None) -> None:
        from diffusers import MarigoldDepthPipeline

        from ugg4d.model.devices import select_device
        from ugg4d.model.hub import describe_download_error
        from ugg4d.model.model_directory import compute_fingerprint

        directory = expand_home(options.marigold)
        source = str(directory) if directory.is_dir() else options.marigold
        try:
            pipeline = MarigoldDepthPipeline.from_pretrained(source, use_safetensors=True)
        except (OSError, ValueError) as error:
            cause = describe_download_error(error)
            raise UserError(f"could not load Marigold from {options.marigold}: {cause}") from error
        pipeline.set_progress_bar_config(disable=True)
        self._pipeline, self._options = pipeline.to(select_device(device)), options
        weights = [compute_fingerprint(path) for path in sorted(directory.rglob("*.safetensors"))]
        self.fingerprint: str | None = ", ".join([options.marigold, *weights, f"diffusers {version('diffusers')}"])

    def __call__(self, task: Task) -> MethodScores:
        depth = DiskBackedStack.from_iterable(task.clip.frames.map(self._predict_depth))
        return MethodScores.from_prediction(self.name, task, Prediction(depth=depth))

    def _predict_depth(self, frame: np.ndarray) -> np.ndarray:
        import torch

        generator = torch.Generator().manual_seed(self._options.seed)
        output = self._pipeline(frame, num_inference_steps=self._options.steps, generator=generator)
        # Shift the output from [0, 1] to [1, 2], because 0 means invalid. The alignment removes the shift.
        return output.prediction[0, ..., 0].astype(np.float32) + 1


class DepthPriorBaseline:
    """A monocular depth model from transformers, run per frame."""

    def __init__(self, options: EvaluateOptions, device: str | None) -> None:
        from ugg4d.model.depth_prior import load_depth_prior
        from ugg4d.model.devices import select_device

        self.name = Path(str(options.prior)).name
        self._prior = load_depth_prior(options.prior, select_device(device))
        self.fingerprint: str | None = self._prior.fingerprint
        self.predicts_disparity = self._prior.predicts_disparity
        if self.predicts_disparity and options.align == "scale":
            raise UserError(f"{self.name} predicts disparity with an unknown shift: use --align scale-shift")

    def __call__(self, task: Task) -> MethodScores:
        maps = task.clip.frames.map(lambda frame: self._prior.predict_raw(frame).clip(1e-6))  # 0 means invalid
        return MethodScores.from_prediction(self.name, task, Prediction(depth=DiskBackedStack.from_iterable(maps)))
