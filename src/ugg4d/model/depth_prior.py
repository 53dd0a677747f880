"""An external monocular depth model, loaded with transformers, whose output replaces the sampled depth."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch

from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.geometry.depth_encoding import HORIZON
from ugg4d.geometry.projection import compute_median_depth, fill_depth_holes, make_pixel_centres, resize_depth
from ugg4d.geometry.viewport import limit_size
from ugg4d.imaging.masks import resize_mask
from ugg4d.model.detail import Detail
from ugg4d.model.hub import describe_download_error
from ugg4d.model.model_directory import compute_fingerprint
from ugg4d.runtime.array_types import Image, Map
from ugg4d.runtime.errors import UserError, explain_out_of_memory, get_first_line

_MAX_PIXELS = 1024 * 768
_MATCHED_QUANTILES = np.linspace(0.05, 0.95, 19)


class DepthPrior:
    def __init__(self, name: str, device: torch.device) -> None:
        """Load `name`, a hub repository or a directory. Remote code and pickles are never executed."""
        from transformers import AutoImageProcessor, AutoModelForDepthEstimation
        from transformers.utils import cached_file, logging

        directory = Path(name).expanduser()
        source = str(directory) if directory.is_dir() else name
        dtype = torch.float32 if device.type == "cpu" else "auto"  # a CPU emulates float16, 13 times slower
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        try:
            self._network = AutoModelForDepthEstimation.from_pretrained(
                source, use_safetensors=True, trust_remote_code=False, dtype=dtype
            ).to(device)
            self._processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = describe_download_error(error) if error.__cause__ else get_first_line(error)
            raise UserError(f"could not load the depth model {name}: {reason}") from error
        weights = sorted(Path(cached_file(source, "config.json")).parent.glob("*.safetensors"))
        self.fingerprint = compute_fingerprint(*weights)
        # Few configs state whether the output is depth or disparity, so probe with a synthetic floor.
        floor = self.predict_raw(_draw_checkerboard_floor())
        self.predicts_disparity = bool(np.median(floor[-len(floor) // 8 :]) > np.median(floor[len(floor) // 2]))

    @explain_out_of_memory()
    @torch.no_grad()
    def predict_raw(self, image: Image) -> Map:
        """Return the model's unaligned output, with the aspect ratio of `image`."""
        width, height = limit_size((image.shape[1], image.shape[0]), _MAX_PIXELS)
        inputs = self._processor(images=np.array(image), input_data_format="channels_last", return_tensors="pt")
        outputs = self._network(**inputs.to(self._network.device, self._network.dtype))
        # ZoeDepth pads its input, and needs the image size to remove the padding.
        padded = {"source_sizes": [image.shape[:2]]} if self._network.config.model_type == "zoedepth" else {}
        results = self._processor.post_process_depth_estimation(outputs, target_sizes=[(height, width)], **padded)
        return results[0]["predicted_depth"].float().cpu().numpy().reshape(height, width)

    def __call__(self, image: Image, detail: Detail) -> Detail:
        """Replace `detail.depth` with this model's prediction, aligned to its scale."""
        prediction = self.predict_raw(image)
        sky = resize_mask(detail.sky, (prediction.shape[1], prediction.shape[0]))
        # Exclude the sky: its depth is a convention that differs between models.
        reference = detail.depth if detail.sky.all() else detail.depth * ~detail.sky
        return replace(detail, depth=align_prior_depth(prediction, reference, self.predicts_disparity), sky=sky)


load_depth_prior = lru_cache(1)(DepthPrior)


def align_prior_depth(prediction: Map, reference: Map, is_disparity: bool) -> Map:
    """Align `prediction` to the `reference` depth: depth by a scale, relative disparity by a scale and a shift."""
    unit = compute_median_depth(reference)
    resized = cv2.resize(prediction, (reference.shape[1], reference.shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)
    if not is_disparity:
        return np.clip(prediction * np.float32(compute_depth_ratio(resized, reference)), unit / 1000, None)
    # Match quantiles, because per-pixel regression would flatten the scene where the two maps disagree.
    x, y = (np.quantile(values[reference > 0], _MATCHED_QUANTILES) for values in (resized, 1 / reference.clip(1e-30)))
    if np.ptp(x) == 0:
        return resize_depth(fill_depth_holes(reference), (prediction.shape[1], prediction.shape[0]))
    scale, shift = np.polyfit(x, y, 1, w=y**-0.5).astype(np.float32)
    return 1 / np.maximum(scale * prediction + shift, np.float32(1 / (HORIZON * unit)))


def _draw_checkerboard_floor() -> Image:
    """Draw a floor from the bottom of the image to a horizon one third from the top."""
    x, y = np.moveaxis(make_pixel_centres((768, 576)) - (384, 192), -1, 0)
    distance = 1 / np.maximum(y, 1e-3)
    tiles = (np.floor(3 * x * distance) + np.floor(1500 * distance)) % 2
    image = np.where(y[..., None] > 0, (90 + 90 * tiles)[..., None] * (1, 0.9, 0.8), (170, 200, 240))
    return cv2.resize(image.astype(np.uint8), (384, 288), interpolation=cv2.INTER_AREA)
