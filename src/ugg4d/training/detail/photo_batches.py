"""Batches of procedural photos of one size, rendered together, cached on disk and augmented on every use."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, batched
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from torch import Tensor

from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.stills.still import Still, decode_jpeg, render_stills, sample_still_scene
from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.io.atomic import replace_atomically
from ugg4d.model.detail import STRIDE
from ugg4d.runtime.array_types import Float, Size, UInt8
from ugg4d.training.detail.augmentation import augment_photo
from ugg4d.training.detail.config import DetailTrainConfig

_ASPECT_WEIGHTS = {(4, 3): 38, (16, 9): 26, (3, 2): 14, (1, 1): 3, (3, 4): 7, (9, 16): 4, (12, 5): 3, (10, 3): 5}
"""Few aspect ratios, because a GPU selects its kernels again for every new shape."""
_PANORAMIC_ENVIRONMENTS = ("road", "roadside", "plain", "avenue", "view")
_MAX_RENDER_PIXELS = 1_700_000
"""Per pass of the renderer, which then needs about 4 GB."""
_MIN_REUSE_LAG = 48
"""In batches. A more recent batch may still be rendering in another worker."""
_MAX_ZOOM = 1.3


class PhotoBatch(NamedTuple):
    rgb: UInt8[Tensor, "B H W 3"]
    encoder_rgb: UInt8[Tensor, "B h w 3"]
    """With one DINOv2 patch per `STRIDE` pixels of `rgb`."""
    model_rgb: UInt8[Tensor, "B h w 3"]
    """At the transformer's frame size."""
    depth: Float[Tensor, "B H W"]
    """In metres; 0 for sky."""
    focal: Float[Tensor, " B"]
    up: Float[Tensor, "B 3"]


@dataclass(frozen=True)
class PhotoBatchLoader:
    """Picklable, for worker processes."""

    config: DetailTrainConfig
    directory: Path
    device: torch.device
    model_size: Size
    dino_patch: int

    def load_round(self, round_index: int) -> list[PhotoBatch]:
        """Return `stream.reuse` batches: batch `round_index`, which is new, then earlier ones."""
        rng = np.random.default_rng([self.config.seed, round_index])
        available = round_index + 1 - _MIN_REUSE_LAG
        # Oversample later batches, which have been available for fewer rounds.
        earlier = (available * rng.random(self.config.stream.reuse - 1) ** 0.4).astype(int)
        indices = [round_index, *(earlier.tolist() if available > 0 else [round_index] * len(earlier))]
        return [self.load_batch(index, rng) for index in indices]

    def load_batch(self, index: int, rng: np.random.Generator) -> PhotoBatch:
        index %= -(-sum(group.count for group in self.config.stills) // self.config.batch)
        aspect, pixel_count = self._sample_format(index)
        stills = self._read_stills(index, aspect, compute_size_for_area(aspect, pixel_count, STRIDE))
        if rng.random() < 0.5:
            smaller_counts = [count for count in self.config.stream.pixels if count < pixel_count]
            pixel_count = max(smaller_counts, default=pixel_count)
        size = compute_size_for_area(aspect, pixel_count, STRIDE)
        images, depths, focals, ups = zip(*(_crop_still(still, size, rng) for still in stills), strict=True)
        photos = [augment_photo(image, rng) for image in images]
        encoder_size = (size[0] // STRIDE * self.dino_patch, size[1] // STRIDE * self.dino_patch)
        short, long = sorted(self.model_size)
        model_size = (short, long) if size[1] > size[0] else (long, short)
        resized = ([resize_image(photo, target) for photo in photos] for target in (encoder_size, model_size))
        columns = (photos, *resized, depths, np.array(focals, np.float32), ups)
        return PhotoBatch._make(torch.from_numpy(np.array(column)) for column in columns)

    def _sample_format(self, index: int) -> tuple[Size, int]:
        rng = Rng(f"format {self.config.seed} {index}")
        aspect = rng.choices(list(_ASPECT_WEIGHTS), list(_ASPECT_WEIGHTS.values()))[0]
        return aspect, rng.choice(self.config.stream.pixels)

    def _read_stills(self, index: int, aspect: Size, size: Size) -> list[Still]:
        path = self.directory / f"{index}.safetensors"
        if not path.exists():
            arrays: dict[str, np.ndarray] = {}
            for row, still in enumerate(self._render_stills(index, aspect, size)):
                depth_png = cv2.imencode(".png", still.depth.clip(0, 6e4).astype(np.float16).view(np.uint16))[1]
                camera = np.array([still.focal, *still.up], np.float32)
                arrays |= {f"jpeg{row}": still.jpeg, f"depth{row}": depth_png, f"camera{row}": camera}
            with replace_atomically(path) as temporary_path:
                save_file(arrays, temporary_path)
        stored, stills = load_file(path), []
        for row in range(self.config.batch):
            depth = np.asarray(cv2.imdecode(stored[f"depth{row}"], cv2.IMREAD_UNCHANGED))
            camera = stored[f"camera{row}"]
            stills.append(Still(stored[f"jpeg{row}"], depth.view(np.float16), float(camera[0]), camera[1:]))
        return stills

    def _render_stills(self, index: int, aspect: Size, size: Size) -> list[Still]:
        config, first_index = self.config, index * self.config.batch
        weights = config.stills[bisect_right(list(accumulate(x.count for x in config.stills)), first_index)].places
        if aspect[0] > 2 * aspect[1]:
            weights = {name: weights[name] for name in _PANORAMIC_ENVIRONMENTS if weights.get(name)} or weights
        seeds = range(config.seed * 10**7 + first_index, config.seed * 10**7 + first_index + config.batch)
        scenes = [sample_still_scene(Rng(x).choices(list(weights), list(weights.values()))[0], x) for x in seeds]
        chunks = batched(scenes, max(1, _MAX_RENDER_PIXELS // (size[0] * size[1])))
        stills = [still for chunk in chunks for still in render_stills(chunk, size, self.device)]
        torch.cuda.empty_cache()  # the workers share one GPU
        return stills


def _crop_still(still: Still, size: Size, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
    """Return the image, depth, focal length and up of a centred crop, resized to `size` and mirrored at random."""
    image, (height, width) = decode_jpeg(still.jpeg), still.depth.shape
    max_scale = min(width / size[0], height / size[1])
    scale = max_scale / rng.uniform(1, min(max(max_scale, 1), _MAX_ZOOM))
    left, top = round((width - scale * size[0]) / 2), round((height - scale * size[1]) / 2)
    crop = np.s_[top : height - top, left : width - left]
    focal = still.focal * max(width, height) / max(image[crop].shape)
    depth = cv2.resize(still.depth[crop].view(np.uint16), size, interpolation=cv2.INTER_NEAREST_EXACT)
    image, up = resize_image(image[crop], size), still.up
    if rng.random() < 0.5:
        image, depth, up = cv2.flip(image, 1), cv2.flip(depth, 1), up * np.array([-1, 1, 1], np.float32)
    return image, depth.view(np.float16), focal, up
