"""The codec without a VAE: each slot is one frame, and its latent is its pixels."""

from ugg4d.geometry.depth_encoding import HORIZON, decode_depth, encode_depth
from ugg4d.geometry.projection import compute_median_depth, resize_depth
from ugg4d.geometry.rays import compute_ray_maps, fit_cameras_to_rays
from ugg4d.geometry.viewport import Viewport, resize_image
from ugg4d.model.codec import Codec
from ugg4d.model.config import RAY_SPACING
from ugg4d.model.image_encoder import as_rgb
from ugg4d.model.latents import Latent
from ugg4d.runtime.array_types import Float, Image, Intrinsics, Map, Poses, Size
from ugg4d.runtime.arrays import Array, as_array, get_namespace, to_numpy

PATCH_SIZE = 14

_RAY_SPACING = RAY_SPACING["patch"]

# The gains bring each stream's standard deviation close to that of the noise.
_DEPTH_GAIN = 3.0
_RAY_GAINS = (4.0, 4.0, 4.0, 8.0, 8.0, 8.0)


class PatchCodec(Codec):
    def get_viewport(self, image_size: Size, whole_frame: bool = False) -> Viewport:
        short, long = sorted(self.config.size)
        return Viewport.from_full_frame(image_size, (short, long) if image_size[1] > image_size[0] else (long, short))

    def round_frame_count(self, min_count: int) -> int:
        return max(min_count, 2)

    def get_slots(self, frame_count: int) -> list[range]:
        return [range(frame, frame + 1) for frame in range(frame_count)]

    def get_latent_shapes(self, frame_count: int, size: Size) -> dict[str, tuple[int, int, int, int]]:
        width, height = size
        return {
            "rgb": (3, frame_count, height, width),
            "ray": (6, frame_count, height // _RAY_SPACING, width // _RAY_SPACING),
            "depth": (1, frame_count, height, width),
        }

    def prepare_image(self, image: Image, view: Viewport) -> Float[Array, "3 H W"]:
        return as_rgb(resize_image(image, view.size), self.device)[0]

    def prepare_depth(self, depth: Map, view: Viewport) -> Float[Array, "H W"]:
        return self.to_device(resize_depth(depth, view.size))

    def compute_length_unit(
        self,
        depth: Float[Array, "T H W"] | None,
        cameras: tuple[Float[Array, "T 4 4"], Float[Array, "T 3 3"]] | None,
        size: Size,
        scene_depth: float | None = None,
    ) -> float:
        """Return the first frame's median depth."""
        return (scene_depth or 1.0) if depth is None else compute_median_depth(to_numpy(depth[0]))

    def encode_rgb(self, rgb: Float[Array, "B T 3 H W"]) -> Latent:
        return rgb.swapaxes(1, 2)

    def decode_rgb(self, latent: Latent) -> Float[Array, "B T 3 H W"]:
        return latent.swapaxes(1, 2).clip(-1, 1)

    def encode_depth(self, depth: Float[Array, "B T H W"]) -> Latent:
        return encode_depth(depth)[:, None] * _DEPTH_GAIN

    def decode_depth(self, latent: Latent, far_percentile: float | None = None) -> Float[Array, "B T H W"]:
        return decode_depth(_smooth_patch_seams(latent[:, 0]) / _DEPTH_GAIN, far_percentile).clip(max=HORIZON)

    def encode_cameras(self, c2w: Float[Array, "B T 4 4"], intrinsics: Float[Array, "B T 3 3"], size: Size) -> Latent:
        rays = compute_ray_maps(c2w, intrinsics, size, (size[0] // _RAY_SPACING, size[1] // _RAY_SPACING))
        return (rays * as_array(_RAY_GAINS, rays.device)[:, None, None]).swapaxes(1, 2)

    def decode_rays(self, latent: Latent) -> Float[Array, "B T 6 h w"]:
        return latent.swapaxes(1, 2) / as_array(_RAY_GAINS, latent.device)[:, None, None]

    def decode_cameras(
        self, latent: Float[Array, "C S h w"], view: Viewport, *, shared: bool = True, averaged: bool = False
    ) -> tuple[Poses, Intrinsics]:
        rays = self.decode_rays(latent[None])[0]
        # Fit in the frame's pixels, which are square, unlike the viewport's.
        return fit_cameras_to_rays(to_numpy(rays), view.image_size, camera_model="centred", shared=shared)


def _smooth_patch_seams(code: Float[Array, "*B H W"]) -> Float[Array, "*B H W"]:
    """Distribute the discontinuity between independently decoded patches over the adjacent half of each."""
    xp = get_namespace(code)
    ramp = (1 - (xp.arange(PATCH_SIZE, dtype=xp.float32, device=code.device) + 0.5) / (PATCH_SIZE / 2)).clip(min=0) / 2
    for _ in range(2):
        patches = 1 * code.reshape(*code.shape[:-1], -1, PATCH_SIZE)  # a copy
        before, after = patches[..., :-1, :], patches[..., 1:, :]
        slopes = (before[..., -1] - before[..., -2], after[..., 1] - after[..., 0])
        min_slope = xp.where(abs(slopes[0]) < abs(slopes[1]), *slopes)
        step = (after[..., 0] - before[..., -1] - min_slope)[..., None]
        before += step * xp.flip(ramp, (0,))
        after -= step * ramp
        code = patches.reshape(code.shape).swapaxes(-1, -2)
    return code
