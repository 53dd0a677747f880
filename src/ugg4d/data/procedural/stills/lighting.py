"""Screen-space lighting that the renderer lacks: reflections, dappled shadows and ambient occlusion."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.shading import dot, normalise
from ugg4d.data.procedural.stills.primitives import sample_direction
from ugg4d.data.procedural.world_batch import to_device
from ugg4d.runtime.array_types import Float

type Field = Float[Tensor, "3 H W"]


def sample_light_modulation(rng: Rng, points: Field, normals: Field, distance: float) -> Float[Tensor, "H W"]:
    """Return a radiance factor for `points`, which are relative to the camera and about `distance` away."""
    reflected = normalise(points - 2 * dot(points, normals) * normals)
    light = rng.uniform(0, 0.7) * _sample_smooth_noise(rng, points, 2.5 / distance, 3)
    light += rng.uniform(0, 0.6) * _sample_smooth_noise(rng, normals, 1.5, 2)
    light += rng.uniform(0, 0.5) * _sample_smooth_noise(rng, reflected, 5, 3).clamp(min=0).square()
    if rng.bernoulli(0.35):
        source = to_device(np.array(sample_direction(rng, (0, 1, 0), 0.6)), points.device)[:, None, None]
        projected = points - dot(points, source) * source
        gaps = _sample_smooth_noise(rng, projected, rng.log_uniform(3, 25) / distance, 6) + rng.symmetric(0.7)
        light += rng.uniform(0.5, 1.8) * (gaps * rng.log_uniform(4, 40)).sigmoid()
    return (light - light.mean()).exp() * _compute_ambient_occlusion(points, normals) ** rng.uniform(0, 3)


def _sample_smooth_noise(rng: Rng, field: Field, frequency: float, wave_count: int) -> Float[Tensor, "H W"]:
    """Return a sum of random sinusoids of `field`, mostly from -1 to 1."""
    directions = np.array([sample_direction(rng) for _ in range(wave_count)])
    frequencies = np.array([[frequency * rng.log_uniform(0.5, 2)] for _ in range(wave_count)])
    wave_vectors = to_device(directions * frequencies, field.device)
    phases = to_device(np.array([[rng.angle()] for _ in range(wave_count)]), field.device)
    return torch.addmm(phases, wave_vectors, field.flatten(1)).sin_().sum(0).view(field.shape[1:]) / wave_count**0.5


def _compute_ambient_occlusion(points: Field, normals: Field) -> Float[Tensor, "H W"]:
    """Return 1 where unoccluded. Only points that are close in 3D occlude, so silhouettes get no halo."""
    coarse_points, coarse_normals = points[:, 1::3, 1::3].contiguous(), normals[:, 1::3, 1::3].contiguous()
    _, rows, columns = coarse_points.shape
    margin, tap_count = 12, 14
    padded, pixel_area = pad(coarse_points, (margin,) * 4, "replicate"), dot(coarse_points, coarse_points) / columns**2
    occlusion = coarse_points.new_zeros(rows, columns)
    for tap in range(tap_count):
        radius = margin ** ((tap + 1) / tap_count)
        x, y = (margin + round(radius * wave(2.4 * tap)) for wave in (math.cos, math.sin))
        step = padded[:, y : y + rows, x : x + columns] - coarse_points
        squared_distance = dot(step, step) + 1e-12
        elevation = (dot(step, coarse_normals) * squared_distance.rsqrt() - 0.1).clamp(min=0)
        occlusion += elevation / (1 + (squared_distance / (20 * radius**2 * pixel_area + 1e-12)).square())
    smooth = avg_pool2d(1 - occlusion[None, None] / tap_count, 3, 1, 1, count_include_pad=False)
    return interpolate(smooth, points.shape[1:], mode="bilinear")[0, 0]
