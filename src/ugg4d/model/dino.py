"""DINOv2's vision transformer, reimplemented because importing transformers takes longer than running it."""

import json

import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import load_file
from torch import Tensor

from ugg4d.model.attention import attend
from ugg4d.model.image_encoder import fetch_dino_files
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.arrays import Device

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Dino:
    """The weights are frozen, so they are kept as a plain dict of tensors instead of an `nn.Module`."""

    def __init__(self, source: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        config_path, weights_path = fetch_dino_files(source)
        config = json.loads(config_path.read_bytes())
        self.device: Device = device
        self.heads, self.patch = config["num_attention_heads"], config["patch_size"]
        self.width, self._eps, self._dtype = config["hidden_size"], config["layer_norm_eps"], dtype
        weights = load_file(weights_path)
        self._weights = {name: tensor.to(device, dtype) for name, tensor in weights.items()}

    @torch.no_grad()
    def __call__(self, rgb: Float[Tensor, "B 3 H W"], layers: tuple[int, ...]) -> Float[Tensor, "B N layers*D"]:
        mean, std = (rgb.new_tensor(values)[:, None, None] for values in (_MEAN, _STD))
        x = self._embed((((rgb + 1) / 2 - mean) / std).to(self._dtype))
        features = []
        for layer in range(max(layers)):
            x = self._apply_layer(x, f"encoder.layer.{layer}")
            if layer + 1 in layers:
                features.append(F.layer_norm(x[:, 1:].float(), (self.width,)))
        return torch.cat(features, -1)

    def _embed(self, image: Float[Tensor, "B 3 H W"]) -> Float[Tensor, "B 1+N D"]:
        patches = rearrange(image, "b c (h p) (w q) -> b (h w) (c p q)", p=self.patch, q=self.patch)
        weight, bias = self._get_weight_and_bias("embeddings.patch_embeddings.projection")
        position_embeddings = self._weights["embeddings.position_embeddings"]
        side = round((position_embeddings.shape[1] - 1) ** 0.5)
        grid = rearrange(position_embeddings[:, 1:].float(), "1 (h w) d -> 1 d h w", h=side)
        grid = F.interpolate(grid, [length // self.patch for length in image.shape[2:]], mode="bicubic")
        tokens = F.linear(patches, weight.flatten(1), bias) + grid.flatten(2).mT.to(self._dtype)
        class_token = self._weights["embeddings.cls_token"] + position_embeddings[:, :1]
        return torch.cat([class_token.expand(image.shape[0], -1, -1), tokens], 1)

    def _apply_layer(self, x: Tensor, name: str) -> Tensor:
        normed = F.layer_norm(x, (self.width,), *self._get_weight_and_bias(f"{name}.norm1"), self._eps)
        query, key, value = (
            self._apply_linear(normed, f"{name}.attention.attention.{part}").unflatten(-1, (self.heads, -1))
            for part in ("query", "key", "value")
        )
        attended = self._apply_linear(attend(query, key, value), f"{name}.attention.output.dense")
        x = torch.addcmul(x, attended, self._weights[f"{name}.layer_scale1.lambda1"])
        normed = F.layer_norm(x, (self.width,), *self._get_weight_and_bias(f"{name}.norm2"), self._eps)
        mlp_output = self._apply_linear(F.gelu(self._apply_linear(normed, f"{name}.mlp.fc1")), f"{name}.mlp.fc2")
        return torch.addcmul(x, mlp_output, self._weights[f"{name}.layer_scale2.lambda1"])

    def _get_weight_and_bias(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]

    def _apply_linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, *self._get_weight_and_bias(name))
