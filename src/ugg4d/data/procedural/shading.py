"""Per-pixel shading. Vectors have their components in the first dimension."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ugg4d.data.procedural.atlas import Atlas, sample_atlas
from ugg4d.data.procedural.patterns import Pattern
from ugg4d.data.procedural.world import Shape
from ugg4d.runtime.array_types import Float

type Vectors = Float[Tensor, "3 F H W"]
type Values = Float[Tensor, "F H W"]


Light = Any
"""A `world.Light` whose fields are tensors, shaped to broadcast over frames."""


class Hits(NamedTuple):
    """The surface attributes at each pixel."""

    point: Vectors
    normal: Vectors
    albedo: Vectors
    gloss: Values
    emission: Values


def dot(a: Vectors, b: Vectors) -> Values:
    return (a[0] * b[0]).addcmul(a[1], b[1]).addcmul(a[2], b[2])


def normalise(vectors: Vectors) -> Vectors:
    return vectors * (dot(vectors, vectors) + 1e-20).rsqrt()


def apply_matrix(matrix: Float[Tensor, "3 3 ..."], vectors: Vectors) -> Vectors:
    return (matrix[:, 0] * vectors[0]).addcmul(matrix[:, 1], vectors[1]).addcmul(matrix[:, 2], vectors[2])


def _compute_step(values: Tensor) -> Tensor:
    """Return 1 where `values` is positive, else 0. On a CPU, blending with this is faster than `where`."""
    return values.sign().clamp(min=0)


def compute_local_normal(shape: Values, local: Vectors) -> Vectors:
    """Return the unnormalised outward normal of a unit shape at the point `local`; for a facet, (x, y, 1)."""
    x, y, z = local
    shape_ids = (Shape.BOX, Shape.TUBE, Shape.CONE, Shape.FACET)
    box, tube, cone, facet = (_compute_step(0.5 - (shape - shape_id).abs()) for shape_id in shape_ids)
    extent = local.abs()
    faces = local * (1 + (extent - extent.amax(0)).sign())
    cap = _compute_step(y * y - x * x - z * z)
    side = 1 - tube * cap
    curved = torch.stack([x * side, torch.lerp(y * (1 - tube + tube * cap), (1 - y) / 4, cone), z * side + facet])
    return torch.lerp(curved, faces, box)


def compute_albedo(atlas: Atlas, material: Tensor, point: Vectors, normal: Vectors, footprint: Values) -> Vectors:
    """Project the texture along the axis closest to `normal`. `footprint` is the pixel size in metres."""
    colour, accent = material[:3], material[3:6]
    texture, width, height, hue_variation, noise_contrast = material[6:11]
    x, y, z = normal.abs()
    horizontal = _compute_step(1.5 * y - x.maximum(z))
    u = torch.lerp(point[0], point[2], _compute_step(x - z) * (1 - horizontal)) / width
    v = torch.lerp(point[1], point[2], horizontal) / height
    footprint = footprint / width.minimum(height)
    blend, red, blue = sample_atlas(atlas, texture, u, v, footprint)
    fine = sample_atlas(atlas, Pattern.NOISE, 3.1 * u + 1.7 * v, 3.1 * v - 1.7 * u, 3.5 * footprint)[0]
    coarse = sample_atlas(atlas, Pattern.NOISE, 0.11 * u - 0.07 * v, 0.11 * v + 0.07 * u, 0.13 * footprint)[0]
    tint = torch.stack([red - 0.5, (1 - red - blue) / 2, blue - 0.5])
    return torch.lerp(colour, accent, blend) * (hue_variation * tint + noise_contrast * (fine + coarse - 1)).exp()


def compute_radiance(
    hits: Hits, light: Light, view: Vectors, direct_visibility: Tensor, ambient_visibility: Tensor
) -> Vectors:
    """The two visibilities scale the direct and the ambient term of `light`."""
    normal, to_source = hits.normal, light.source - hits.point
    squared_distance = dot(to_source, to_source)
    to_source = to_source * squared_distance.rsqrt()
    irradiance = dot(normal, to_source).clamp(min=0) * direct_visibility / (1 + light.falloff * squared_distance)
    direct = light.direct * irradiance
    ambient = light.ambient * ((0.8 + 0.2 * normal[1]) * ambient_visibility)
    cosine = dot(normal, view)
    reflected = view - 2 * cosine * normal
    highlight = dot(reflected, to_source).clamp(min=0.3) ** 32
    fresnel = 0.04 + 0.6 * (1 - cosine.abs()).square().square()
    specular = direct * highlight + _compute_clear_sky(light, reflected) * (fresnel * ambient_visibility)
    return hits.albedo * (ambient + direct + hits.emission) + hits.gloss * specular


def _compute_clear_sky(light: Light, direction: Vectors) -> Vectors:
    return torch.lerp(light.zenith, light.horizon, (-4 * direction[1].clamp(min=0)).exp())


def compute_sky_radiance(atlas: Atlas, light: Light, view: Vectors) -> Vectors:
    """Clouds are at infinity, so they have no parallax."""
    uv_scale = 0.07 / (view[1].abs() + 0.15)
    u, v = view[0] * uv_scale + light.source[0], view[2] * uv_scale + light.source[2]
    detail, cover, shade = sample_atlas(atlas, Pattern.NOISE, u, v, 0.02 * uv_scale)
    cloud = ((cover + 0.3 * detail - 1.1 + 0.6 * light.clouds) * 4).clamp(0, 1) * (8 * view[1]).clamp(0, 1)
    return torch.lerp(_compute_clear_sky(light, view), light.horizon[1] * (0.7 + shade), cloud)
