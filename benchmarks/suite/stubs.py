"""Stubs that let nano and the release architecture run without downloads or diffusers, equally on every device."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import save_file
from torch import Tensor

from ugg4d.model.codec import Codec
from ugg4d.model.config import CodecConfig
from ugg4d.model.model_directory import CONFIG_FILE, NANO_DIRECTORY
from ugg4d.model.wan_codec import FRAMES_PER_SLOT, STRIDE, WanCodec
from ugg4d.training.rng import BatchRng

from .denoiser import make_random_tensors

CPU = torch.device("cpu")
TINY_RELEASE = Path(__file__).parents[2] / "tests/golden/release/tiny_ugg.safetensors"


def write_random_dino(directory: Path) -> None:
    """Write random weights in DINOv2-small's layout."""
    width, patch_size, position_count = 384, 14, 1 + 37**2
    weights = {"embeddings.patch_embeddings.projection": (width, 3 * patch_size**2)}
    shapes = {"embeddings.cls_token": (1, 1, width), "embeddings.position_embeddings": (1, position_count, width)}
    attention = [*(f"attention.{part}" for part in ("query", "key", "value")), "output.dense"]
    for layer in (f"encoder.layer.{index}" for index in range(12)):
        weights |= {f"{layer}.attention.{part}": (width, width) for part in attention}
        weights |= {f"{layer}.mlp.fc1": (4 * width, width), f"{layer}.mlp.fc2": (width, 4 * width)}
        weights |= {f"{layer}.norm{half}": (width,) for half in (1, 2)}
        shapes |= {f"{layer}.layer_scale{half}.lambda1": (width,) for half in (1, 2)}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    # With scales near 0, a fault within a layer would hardly show.
    tensors = {name: tensor + 0.5 * ("lambda" in name) for name, tensor in make_random_tensors(shapes, CPU)}
    embedding = "embeddings.patch_embeddings.projection.weight"
    tensors[embedding] = tensors[embedding].view(width, 3, patch_size, patch_size)
    directory.mkdir()
    save_file(tensors, directory / "model.safetensors")
    sizes = {"hidden_size": width, "num_attention_heads": 6, "patch_size": patch_size, "layer_norm_eps": 1e-6}
    (directory / "config.json").write_text(json.dumps(sizes))


def create_offline_nano(scratch_directory: Path) -> Path:
    """Return a copy of nano whose image encoder is a random DINOv2, in the subdirectory `dino`. It is written once."""
    if not (directory := scratch_directory / "nano").exists():
        staging = scratch_directory / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        shutil.copytree(NANO_DIRECTORY, staging)
        write_random_dino(staging / "dino")
        config = json.loads((staging / CONFIG_FILE).read_bytes())
        config["codec"]["guide_encoder"] = "dino"
        (staging / CONFIG_FILE).write_text(json.dumps(config))
        staging.rename(directory)
    return directory


class PoolingCodec(WanCodec):
    """A stub of the VAE: its 48 channels are a slot's mean frame, pooled to 4 x 4 pixels per latent cell."""

    channels = 48

    def __init__(self, config: CodecConfig, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        Codec.__init__(self, config, device)

    def encode_rgb(self, rgb: Tensor) -> Tensor:
        means = torch.stack([rgb[:, slot.start : slot.stop].mean(1) for slot in self.get_slots(rgb.shape[1])], 2)
        pooled = F.avg_pool3d(means, (1, STRIDE // 4, STRIDE // 4))
        return rearrange(pooled, "b c s (h p) (w q) -> b (c p q) s h w", p=4, q=4)

    def decode_rgb(self, latent: Tensor) -> Tensor:
        pooled = rearrange(latent, "b (c p q) s h w -> b c s (h p) (w q)", p=4, q=4)
        slots = self.get_slots(FRAMES_PER_SLOT * (latent.shape[2] - 2) + 2)
        frames = pooled[:, :, [index for index, slot in enumerate(slots) for _ in slot]]
        # A random model's latents are far out of range, and clipping would hide their errors.
        return F.interpolate(frames, scale_factor=(1, STRIDE // 4, STRIDE // 4)).transpose(1, 2).div(3).tanh()


@contextmanager
def patch_downloads(scratch_directory: Path) -> Iterator[None]:
    """Replace the VAE, and the DINOv2 that the release's search loads."""
    with (
        patch("ugg4d.model.torch_loading.WanCodec", PoolingCodec),
        patch("ugg4d.model.image_encoder.DINO_SMALL", str(create_offline_nano(scratch_directory) / "dino")),
    ):
        yield


class HostRng(BatchRng):
    def __init__(self, seed: int, indices: Sequence[int], device: torch.device) -> None:
        super().__init__(seed, indices, device)
        self._host = BatchRng(seed, indices, CPU)

    def sample_normal(self, *shape: int) -> Tensor:
        return self._host.sample_normal(*shape).to(self.device)


@contextmanager
def patch_device_noise() -> Iterator[None]:
    """Draw training noise on the CPU and disable sensor noise, as a seed gives different values on each device."""
    from ugg4d.data.procedural.sensor_model import SensorModel, apply_sensor_models

    def apply_without_noise(
        radiance: Tensor, sensors: Sequence[SensorModel], generators: list[torch.Generator]
    ) -> Tensor:
        return apply_sensor_models(radiance, [sensor._replace(noise=0.0) for sensor in sensors], generators)

    with (
        patch("ugg4d.training.data_loader.BatchRng", HostRng),
        patch("ugg4d.data.procedural.batch.apply_sensor_models", apply_without_noise),
    ):
        yield
