"""The release's codec: Wan2.2's VAE for RGB and depth, and rays packed four frames per slot."""

from pathlib import Path
from threading import Lock

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from ugg4d.geometry.depth_encoding import decode_depth, encode_depth
from ugg4d.geometry.projection import compute_median_depth
from ugg4d.geometry.rays import compute_ray_maps, fit_cameras_to_dense_rays, fit_cameras_to_rays
from ugg4d.geometry.viewport import Viewport, compute_size_for_area
from ugg4d.model.codec import Codec
from ugg4d.model.config import RAY_SPACING, CodecConfig
from ugg4d.model.hub import HubFile, fetch_files
from ugg4d.model.latents import Latent
from ugg4d.runtime.array_types import Float, Image, Intrinsics, Map, Poses, Size
from ugg4d.runtime.errors import UserError

STRIDE = RAY_SPACING["wan"]
FRAMES_PER_SLOT = 4
RAY_CHANNELS = 6 * FRAMES_PER_SLOT

_FAR_PERCENTILE = 2.0


def list_vae_files(source: str) -> list[HubFile]:
    """`source` is the VAE's directory, or a directory or hub repository with a `vae` subdirectory."""
    prefix = "" if Path(source, "config.json").is_file() else "vae/"
    return [(source, prefix + name) for name in ("config.json", "diffusion_pytorch_model.safetensors")]


class WanCodec(Codec):
    """The first and last frames each have their own slot, which depends on no other frame."""

    def __init__(self, config: CodecConfig, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(config, device)
        directory = fetch_files(list_vae_files(str(config.vae)))[0].parent
        from diffusers import AutoencoderKLWan

        try:
            vae = AutoencoderKLWan.from_pretrained(directory, torch_dtype=dtype, use_safetensors=True)
            self._vae = vae.to(device).requires_grad_(False)
        except (OSError, ValueError, TypeError, NotImplementedError) as error:
            raise UserError(f"{config.vae} is not a Wan VAE that diffusers can read") from error
        if vae.config.scale_factor_spatial != STRIDE:
            raise UserError(f"{config.vae} is not Wan2.2's VAE: its scale_factor_spatial must be {STRIDE}")
        self.channels: int = vae.config.z_dim
        self._mean = self.to_device(vae.config.latents_mean)[:, None, None, None]
        self._std = self.to_device(vae.config.latents_std)[:, None, None, None]
        self._vae_lock = Lock()  # the VAE is stateful: it caches features between a clip's frames

    def get_viewport(self, image_size: Size, whole_frame: bool = False) -> Viewport:
        width, height = self.config.size
        if whole_frame:
            return Viewport.from_full_frame(image_size, compute_size_for_area(image_size, width * height, 2 * STRIDE))
        return Viewport.from_centre_crop(image_size, self.config.size)

    def round_frame_count(self, min_count: int) -> int:
        return min_count + (2 - min_count) % FRAMES_PER_SLOT

    def get_slots(self, frame_count: int) -> list[range]:
        middle = [range(start, start + FRAMES_PER_SLOT) for start in range(1, frame_count - 1, FRAMES_PER_SLOT)]
        return [range(1), *middle, range(frame_count - 1, frame_count)]

    def get_latent_shapes(self, frame_count: int, size: Size) -> dict[str, tuple[int, int, int, int]]:
        grid = (len(self.get_slots(frame_count)), size[1] // STRIDE, size[0] // STRIDE)
        return {"rgb": (self.channels, *grid), "ray": (RAY_CHANNELS, *grid), "depth": (self.channels, *grid)}

    def prepare_image(self, image: Image, view: Viewport) -> Float[Tensor, "3 H W"]:
        pixels = torch.tensor(view.crop(image), device=self.device).permute(2, 0, 1).float()
        return F.interpolate(pixels[None], view.size[::-1], mode="bilinear")[0] / 127.5 - 1

    def prepare_depth(self, depth: Map, view: Viewport) -> Float[Tensor, "H W"]:
        return F.interpolate(self.to_device(view.crop(depth))[None, None], view.size[::-1])[0, 0]

    def compute_length_unit(
        self,
        depth: Float[Tensor, "T H W"] | None,
        cameras: tuple[Float[Tensor, "T 4 4"], Float[Tensor, "T 3 3"]] | None,
        size: Size,
        scene_depth: float | None = None,
    ) -> float:
        """Return the largest Plücker moment, and at least 1. Without cameras, return the clip's median depth."""
        if cameras is not None:
            return max(1.0, _compute_fine_rays(*cameras, size)[:, 3:].abs().max().item())
        return 1.0 if depth is None else compute_median_depth(depth.nan_to_num(posinf=0).cpu().numpy())

    def encode_rgb(self, rgb: Float[Tensor, "B T 3 H W"]) -> Latent:
        video = rgb.transpose(1, 2).to(self._vae.dtype)
        with self._vae_lock:
            parts = [self._vae.encode(part).latent_dist.mode() for part in _split_last(video)]
        return (torch.cat(parts, 2).float() - self._mean) / self._std

    def decode_rgb(self, latent: Latent) -> Float[Tensor, "B T 3 H W"]:
        code = (latent * self._std + self._mean).to(self._vae.dtype)
        with self._vae_lock:
            parts = [self._vae.decode(part).sample for part in _split_last(code)]
        return torch.cat(parts, 2).transpose(1, 2).float()

    def encode_depth(self, depth: Float[Tensor, "B T H W"]) -> Latent:
        return self.encode_rgb(encode_depth(depth)[:, :, None].expand(-1, -1, 3, -1, -1))

    def decode_depth(self, latent: Latent, far_percentile: float | None = None) -> Float[Tensor, "B T H W"]:
        percentile = _FAR_PERCENTILE if far_percentile is None else far_percentile
        return torch.stack([decode_depth(code, percentile) for code in self.decode_rgb(latent).mean(2)])

    def encode_cameras(self, c2w: Float[Tensor, "B T 4 4"], intrinsics: Float[Tensor, "B T 3 3"], size: Size) -> Latent:
        fine = _compute_fine_rays(c2w, intrinsics, size).float().clamp(-1, 1)
        rays = reduce(fine, "b t c (h 2) (w 2) -> b t c h w", "mean")[:, self._get_packed_indices(c2w.shape[1])]
        return rearrange(rays, "b (s j) (part xyz) h w -> b (part j xyz) s h w", j=FRAMES_PER_SLOT, part=2)

    def decode_rays(self, latent: Latent) -> Float[Tensor, "B T 6 h w"]:
        return torch.stack([unpack_frame_rays(clip) for clip in latent])

    def decode_cameras(
        self, latent: Float[Tensor, "C S h w"], view: Viewport, *, shared: bool = True, averaged: bool = False
    ) -> tuple[Poses, Intrinsics]:
        if averaged:
            rays = unpack_averaged_rays(latent, view.size)
            c2w, intrinsics = fit_cameras_to_dense_rays(rays, shared=shared)
        else:
            c2w, intrinsics = fit_cameras_to_rays(unpack_frame_rays(latent).cpu().numpy(), view.size, shared=shared)
        return c2w, view.to_frame @ intrinsics

    def _get_packed_indices(self, frame_count: int) -> list[int]:
        """Return the four frame indices of each slot. A single-frame slot repeats its frame."""
        return np.concatenate([np.resize(slot, FRAMES_PER_SLOT) for slot in self.get_slots(frame_count)]).tolist()


def unpack_frame_rays(latent: Float[Tensor, "24 S h w"]) -> Float[Tensor, "T 6 h w"]:
    """Invert the packing: read each frame's rays from its own channels."""
    slots = _unpack_slots(latent)
    return torch.cat([slots[:1].mean(1), slots[1:-1].flatten(0, 1), slots[-1:].mean(1)])


def unpack_averaged_rays(latent: Float[Tensor, "24 S h w"], size: Size) -> Float[Tensor, "T 6 H W"]:
    """Interpolate each slot's mean rays, as the authors do. This shifts frames in time by up to 2.3 frames."""
    means = _unpack_slots(latent).mean(1).transpose(0, 1)
    frame_count = FRAMES_PER_SLOT * (latent.shape[1] - 2) + 2
    return F.interpolate(means[None], (frame_count, *size[::-1]), mode="trilinear")[0].transpose(0, 1)


def _unpack_slots(latent: Float[Tensor, "24 S h w"]) -> Float[Tensor, "S 4 6 h w"]:
    return rearrange(latent, "(part j xyz) s h w -> s j (part xyz) h w", j=FRAMES_PER_SLOT, part=2)


def _compute_fine_rays(
    c2w: Float[Tensor, "*T 4 4"], intrinsics: Float[Tensor, "*T 3 3"], size: Size
) -> Float[Tensor, "*T 6 2*h 2*w"]:
    return compute_ray_maps(c2w, intrinsics, size, (2 * size[0] // STRIDE, 2 * size[1] // STRIDE))


def _split_last(clip: Float[Tensor, "B C T H W"]) -> tuple[Tensor, Tensor]:
    """Split `clip` into a standard Wan clip and its last frame or slot, which is coded as an image."""
    return clip[:, :, :-1], clip[:, :, -1:]
