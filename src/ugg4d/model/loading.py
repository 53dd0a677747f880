"""Model loading: ONNX Runtime where it applies, otherwise torch."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ugg4d.model.config import DetailConfig, ModelConfig
from ugg4d.model.detail import DetailDecoder
from ugg4d.model.image_encoder import fetch_dino_files
from ugg4d.model.model import Model
from ugg4d.model.model_directory import (
    DETAIL_FILE,
    NANO_DIRECTORY,
    WEIGHTS_FILE,
    compute_fingerprint,
    read_config,
    resolve_model_path,
)
from ugg4d.model.motion import MOTION_FILE
from ugg4d.model.onnx_model import DINO_CONFIG, OnnxDetailNetwork, OnnxDino, OnnxTransformer
from ugg4d.model.onnx_session import IncompatibleWeightsError
from ugg4d.model.patch_codec import PatchCodec
from ugg4d.model.presets import apply_load_options
from ugg4d.options import LoadOptions
from ugg4d.runtime.arrays import HOST

# Device files of the NVIDIA, Jetson, AMD and WSL GPU drivers.
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/nvhost-gpu", "/dev/kfd", "/dev/dxg")


def load_model(name: str | Path, options: LoadOptions = LoadOptions()) -> Model:
    """Load `name`: nano, release, a model directory, or the authors' checkpoint by path or hub repository."""
    model, motion_path = _load_networks(name, options), resolve_model_path(name) / MOTION_FILE
    return replace(model, motion_path=motion_path) if motion_path.is_file() else model


def _load_networks(name: str | Path, options: LoadOptions) -> Model:
    path = resolve_model_path(name)
    if name != "release" and (path / WEIGHTS_FILE).is_file() and _can_use_onnx(options):
        config = apply_load_options(read_config(path), options)
        if _has_nano_architecture(config):
            # Fall back to torch, which reads more dtypes and reports invalid weights by name.
            with suppress(IncompatibleWeightsError):
                return _load_onnx_model(config, path / WEIGHTS_FILE, options)
    from ugg4d.model.torch_loading import load_torch_model

    return load_torch_model(name, options)


def _can_use_onnx(options: LoadOptions) -> bool:
    """ONNX Runtime may be absent, because its wheels lag a new Python release by months."""
    if options.precision or options.compile == "always" or not find_spec("onnxruntime"):
        return False
    if options.device is not None:
        return options.device == "cpu"
    has_driver = shutil.which("nvidia-smi") or any(Path(path).exists() for path in _GPU_DRIVERS)
    if not has_driver or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return True
    from ugg4d.model.devices import select_device

    return select_device(None).type == "cpu"


def _has_nano_architecture(config: ModelConfig) -> bool:
    codec = config.codec
    if config.transformer != read_config(NANO_DIRECTORY).transformer or codec.kind != "patch":
        return False
    if codec.guide_encoder is None or codec.detail not in (None, DetailConfig()):
        return False
    return DINO_CONFIG.items() <= json.loads(fetch_dino_files(codec.guide_encoder)[0].read_bytes()).items()


def _load_onnx_model(config: ModelConfig, weights_path: Path, options: LoadOptions) -> Model:
    detail_config = config.codec.detail
    files = [weights_path, weights_path.with_name(DETAIL_FILE)] if detail_config else [weights_path]
    with ThreadPoolExecutor(1) as pool:
        fingerprint = pool.submit(compute_fingerprint, *files)
        dino = OnnxDino(fetch_dino_files(str(config.codec.guide_encoder))[1])
        detail = DetailDecoder(detail_config, OnnxDetailNetwork(config, weights_path), dino) if detail_config else None
        transformer, codec = OnnxTransformer(weights_path), PatchCodec(config.codec, HOST)
    return Model(config, transformer, codec, dino, fingerprint.result(), options=options, detail=detail)
