"""Options common to the command line and the Python API. Field docstrings are the `--help` text.

This module must import nothing heavy, so that `--help` starts quickly.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from numbers import Real
from os import PathLike
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from ugg4d.runtime.errors import UserError, suggest_name


def check_keywords(keywords: Iterable[str], *option_classes: type) -> None:
    """Raise `UserError` for a keyword that is not a field of any of `option_classes`."""
    valid_names = [field.name for option_class in option_classes for field in fields(option_class)]
    if unknown := next((name for name in keywords if name not in valid_names), None):
        raise UserError(f"there is no option {unknown} here; {suggest_name(unknown, valid_names)}")


def _check_positive(options: Any, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not 0 < value < 1e12:
            raise UserError(f"{name} must be a finite number above 0, not {value}")


def coerce_type(name: str, value: Any, annotation: Any) -> Any:
    """Convert `value` losslessly to the type in `annotation`, or raise a `UserError` that names `name`.

    This accepts a NumPy scalar for a number, a path for a string and a list for a tuple. It validates Python arguments,
    as tyro does those of the command line.
    """
    try:
        return _convert(value, annotation)
    except (TypeError, ValueError, OverflowError):
        value_repr = " ".join(repr(value).split())[:60]
        raise UserError(f"{name} must be {_describe_type(annotation)}, not {value_repr}") from None


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        for member in arguments:
            with suppress(TypeError, ValueError):
                return _convert(value, member)
    elif origin is tuple:
        items = [value] if isinstance(value, str | PathLike) else list(value)
        item_types = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        return tuple(_convert(*pair) for pair in zip(items, item_types, strict=True))
    elif origin is Literal:
        return arguments[arguments.index(value)]
    else:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if annotation is str and (isinstance(value, PathLike) or type(value).__name__ == "device"):
            return str(value)
        if annotation is bool and isinstance(value, int) and value in (0, 1):
            return bool(value)
        if annotation in (int, float):
            if isinstance(value, Real) and not isinstance(value, bool) and (annotation is float or value % 1 == 0):
                return annotation(value)
        elif isinstance(value, annotation):
            return value
    raise TypeError


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin is tuple:
        return f"{'several' if arguments[-1] is ... else len(arguments)} values, each {_describe_type(arguments[0])}"
    if arguments:
        return " or ".join(_describe_type(member) for member in arguments if member is not NoneType)
    descriptions = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
    return descriptions.get(annotation, f"a {annotation.__name__}")


def _check_types(options: Any) -> None:
    for field in fields(options):
        object.__setattr__(options, field.name, coerce_type(field.name, getattr(options, field.name), field.type))


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Where and how a model runs: the keywords of `Pipeline.load`."""

    device: str | None = None
    """cpu, cuda, cuda:1, mps. By default a CUDA GPU if there is one, else the CPU."""
    preset: Literal["exact", "fast", "faster", "fastest"] = "exact"
    """Trade the release's accuracy for time: fewer steps and pruned search, then FP8, then no guidance."""
    precision: Literal["float32", "bfloat16", "fp8"] | None = None
    """By default 8-bit integers for nano on a CPU, else bfloat16 if the hardware has it, else float32."""
    gpu_memory: float | None = None
    """GPU memory budget in GB. By default all free memory. Blocks that do not fit stream from the host."""
    compile: Literal["auto", "always", "never"] = "auto"
    """By default a GPU compiles the model for a job that is long enough to gain from it."""
    cuda_graphs: bool = False
    """Replay the model as a CUDA graph, unless blocks are streamed."""
    cudnn_attention: bool = False
    """Prefer cuDNN's attention kernel."""
    flow: Literal["dis", "raft"] | None = None
    """The optical flow that scores candidates. By default DIS for nano and RAFT for release."""
    vae: str | None = None
    """Another Wan VAE for release: a diffusers directory, or a hub repository with a `vae` subdirectory."""
    text_encoder: str | None = None
    """Another umT5 for release: a directory or hub repository that contains `text_encoder` and `tokenizer`."""
    frame_size: tuple[int, int] | None = None
    """The model's input width and height. By default its training size."""
    window: int | None = None
    """The maximum frame count in one pass of the model. By default its training length."""

    def __post_init__(self) -> None:
        _check_types(self)
        if self.gpu_memory is not None and not self.gpu_memory > 0:
            raise UserError(f"gpu_memory must be above 0, not {self.gpu_memory}")

    def get_result_settings(self) -> dict[str, Any]:
        """Return the options that affect results. A resumed run may change the others."""
        execution_options = ("device", "gpu_memory", "compile", "cuda_graphs", "cudnn_attention")
        return {name: value for name, value in vars(self).items() if name not in execution_options}


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """How samples are drawn. The default of an unset option depends on the model and the task."""

    samples: int | None = None
    """Candidates to draw. The one most consistent with optical flow is kept."""
    steps: int | None = None
    """Denoising steps."""
    seed: int = 0
    """The same seed gives the same result."""
    shift: float | None = None
    """Shift of the noise schedule: higher spends more steps at high noise."""
    history_guidance: float | None = None
    """Guidance scale for the observed inputs."""
    text_guidance: float | None = None
    """Guidance scale for the prompt."""
    context_label: Literal["clean", "authors"] | None = None
    """The noise level that observed slots are labelled with: 0, or the authors' last timestep."""
    whole_frame: bool = False
    """Run a model that was trained on a centre crop on the whole frame, which is not its training size."""
    ray_decoding: Literal["own", "averaged"] = "own"
    """Read each frame's own ray channels, or average them as the authors do."""
    far_percentile: float | None = None
    """The farthest percent of depth that is clamped to one value. The release uses 2; 10 suits outdoors."""
    zoom: bool = False
    """Estimate a focal length for each frame, instead of one for the clip."""
    prior: str | None = None
    """A transformers model for single-image depth: a directory or a hub name."""

    def __post_init__(self) -> None:
        _check_types(self)
        for name, minimum, maximum in (("samples", 1, 1024), ("steps", 1, 1000), ("seed", 0, 2**63 - 1)):
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise UserError(f"{name} must be from {minimum} to {maximum}, not {value}")
        if self.shift is not None and not 0 < self.shift < 1000:
            raise UserError(f"shift must be above 0 and below 1000, not {self.shift}")
        if not 0 <= (self.far_percentile or 0) < 100:
            raise UserError(f"far_percentile must be 0 or more and below 100, not {self.far_percentile}")
        for name in ("history_guidance", "text_guidance"):
            if not abs(getattr(self, name) or 0) < 1000:
                raise UserError(f"{name} must be between -1000 and 1000, not {getattr(self, name)}")


LensModel = Literal["auto", "pinhole", "radial", "fisheye"]


@dataclass(frozen=True, kw_only=True)
class ReconstructOptions(SamplingOptions):
    """The keywords of `Pipeline.reconstruct`, apart from the input's."""

    verifier: Literal["robust", "paper"] = "robust"
    """How candidates are scored. robust adds feature matches and a rotation score to the paper's verifier."""
    prune: bool = False
    """Drop the worst candidates during denoising. Not validated on the release's weights."""
    refine: bool = True
    """Correct the model's sample by its detail decoder, and by bundle adjustment on optical flow."""
    lens: LensModel = "auto"
    """The distortion model to estimate and remove. By default, whichever the images clearly support, if any."""
    camera_height: float | None = None
    """The camera's typical height above the ground in metres, which makes the result metric."""
    dense: bool = False
    """Sharpen depth by multi-view stereo, at the frames' own size up to about a megapixel."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_positive(self, "camera_height")


CameraMove = Literal["orbit", "dolly", "truck", "crane", "pan", "spiral", "dolly-zoom"]
VideoPath = Literal["smooth", "fixed"]


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(SamplingOptions):
    """The keywords of `Pipeline.generate`, apart from the input's."""

    amount: float = 1.0
    """The scale factor of a named path, or of the time that smooth averages over. A negative one reverses a move."""
    freeze: int | None = None
    """Show the instant of this frame of a video, from 0, throughout: bullet time."""
    remove_moving: bool = False
    """Leave out whatever moves in a video, for a clean plate."""
    reproject: bool | None = None
    """Reproject the given images into new views, instead of using the model's pixels. The default for nano."""
    scene_depth: float | None = None
    """The first image's median depth in the cameras' units, if the images do not determine it."""
    size: tuple[int, int] | None = None
    """The clip's width and height. By default the images'. They are centre-cropped to its aspect ratio."""
    fps: float | None = None
    """The clip's frames per second. By default the video's, or 25."""
    depth_holes: Literal["filled", "far"] = "filled"
    """Fill holes in given depth with the nearest known depth, or treat them as sky, as the authors do."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None and min(self.size) < 16:
            raise UserError(f"size must be at least 16 pixels a side, not {self.size[0]} x {self.size[1]}")
        if self.fps is not None and not 1 <= self.fps <= 120:
            raise UserError(f"fps must be from 1 to 120, not {self.fps}")
        if self.freeze is not None and self.freeze < 0:
            raise UserError(f"freeze must be a frame index of 0 or more, not {self.freeze}")
        if not abs(self.amount) <= 30:
            raise UserError(f"amount must be from -30 to 30, not {self.amount}")
        if self.scene_depth is not None and not 1e-9 < self.scene_depth < 1e12:
            raise UserError(f"scene_depth must be a finite number above 0, not {self.scene_depth}")


@dataclass(frozen=True, kw_only=True)
class GeometryOptions:
    """How given cameras and depth are read."""

    camera_pixels: Literal["frames", "authors", "cropped", "stretched"] | None = None
    """The image that a camera file's intrinsics refer to. If it states no size: the frames, or the authors' 384 x 288
    crop. If it states another aspect ratio: whether the frames were cropped or stretched from that.
    """
    depth_unit: float | None = None
    """Metres per unit of the given depth. By default 16-bit values are millimetres."""
    metric: bool = False
    """The given poses or depth are in metres, so mark the result as metric."""

    def __post_init__(self) -> None:
        _check_types(self)
        _check_positive(self, "depth_unit")


@dataclass(frozen=True, kw_only=True)
class InputOptions(GeometryOptions):
    """Which frames are read, and what is known about them."""

    start: float | None = None
    """Where to start in a video, in seconds."""
    end: float | None = None
    """Where to stop in a video, in seconds."""
    fps: float | None = None
    """Keep at most this many frames per second of a video."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_positive(self, "end", "fps")
        if self.start is not None and not 0 <= self.start < (self.end or 1e12):
            raise UserError(f"start must be 0 or more, and before the end, not {self.start}")

    @property
    def selects_frames(self) -> bool:
        return (self.start, self.end, self.fps) != (None, None, None)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(ReconstructOptions):
    """The keywords of `ugg4d.evaluation.evaluate`."""

    task: Literal["depth", "pose", "views"]
    """What to score."""
    sparse: bool = False
    """Input only the first and last frames for depth and pose, and only the first, instead of both, for views."""
    unordered: int | None = None
    """For pose, input this many random frames in random order, and score all pairs by AUC."""
    frames: int = 50
    """The maximum frame count of each clip, from its start."""
    stride: int = 1
    """The step between the frames that are used."""
    clips: tuple[str, ...] = ()
    """Only clips whose names match one of these patterns, such as 'chess/*'."""
    layout: str | None = None
    """The dataset's layout, if it is not recognised."""
    crop: bool = False
    """Score only the paper's 4:3 centre crop. Implied by a model whose input is that crop."""
    align: Literal["scale-shift", "scale"] = "scale-shift"
    """The transform fitted to each clip's depth before it is scored."""
    max_depth: float | None = None
    """Ground truth at or beyond this depth is not scored. By default 70, with no limit on KITTI."""
    lpips: Literal["vgg", "alex", "squeeze", "none"] = "alex"
    """LPIPS's backbone, which is downloaded on first use."""
    predictions: str | None = None
    """Score this directory of saved predictions instead of a model."""
    disparity: bool = False
    """The saved predictions are disparity (inverse depth), and are aligned as such."""
    baseline: Literal["colmap", "marigold", "prior"] | None = None
    """Run this method instead of a model. prior is the depth model that --prior names, alone."""
    marigold: str = "prs-eth/marigold-depth-v1-1"
    """Marigold's checkpoint: a hub repository or a directory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frames < 1 or self.stride < 1:
            raise UserError(f"frames and stride must be at least 1, not {self.frames} and {self.stride}")
        if self.max_depth is not None and not self.max_depth > 0:
            raise UserError(f"max_depth must be above 0, not {self.max_depth}")
        if self.unordered is not None and (self.unordered < 2 or self.task != "pose" or self.sparse):
            raise UserError(
                f"unordered takes 2 or more frames (got {self.unordered}), and requires task=pose without sparse"
            )
        if self.baseline == "prior" and not self.prior:
            raise UserError("the prior baseline needs a depth model: give --prior MODEL")
        if self.disparity and not ((self.predictions or self.baseline == "prior") and self.task == "depth"):
            raise UserError("disparity requires task=depth, with saved predictions or the prior baseline")
        if self.predictions and self.baseline:
            raise UserError("score saved predictions or a baseline, not both")
        if self.baseline and self.task != (task := "pose" if self.baseline == "colmap" else "depth"):
            raise UserError(f"{self.baseline} gives only {task}, so it cannot be scored on {self.task}")
        if self.baseline == "marigold" and self.align == "scale":
            raise UserError("Marigold's depth has an unknown shift, so a scale alone cannot align it")
