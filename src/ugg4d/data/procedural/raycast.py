"""Tiled ray casting: each pixel's depth and solid index. Rays are tested only against solids in their tile."""

from collections.abc import Callable
from functools import cache

import torch
from einops import rearrange
from torch import Tensor

from ugg4d.data.procedural.world import Shape
from ugg4d.runtime.array_types import Bool, Float, Int, Size
from ugg4d.runtime.torch_compile import compile_if_possible

TILE_SIDE = 14
NEAR, FAR = 0.01, 1e6

type Triple = tuple[Tensor, Tensor, Tensor]


@cache
def compile_cached(function: Callable) -> Callable:
    """Return `function` compiled by torch.compile with dynamic shapes."""
    return compile_if_possible(function, dynamic=True)


def cast_rays(
    shape: Int[Tensor, "F P"],
    centre: Float[Tensor, "F P 3"],
    axes: Float[Tensor, "F P 3 3"],
    origin: Float[Tensor, "F P 3"],
    to_local: Float[Tensor, "F P 3 3"],
    size: Size,
    compiled: bool = False,
) -> tuple[Float[Tensor, "F H W"], Int[Tensor, "F H W"]]:
    """Return the depth (`FAR` for a miss) and the solid index. Solids of shape -1 are ignored.

    `centre` and `axes` are in homogeneous pixels. In a solid's local frame, the camera is at `origin` and
    the ray of pixel (x, y) has the direction `to_local @ (x, y, 1)`.
    """
    columns, rows = -(-size[0] // TILE_SIDE), -(-size[1] // TILE_SIDE)
    column_overlap = _compute_tile_overlap(centre, axes, 0, columns)
    row_overlap = _compute_tile_overlap(centre, axes, 1, rows)
    in_view = column_overlap.any(-1) & row_overlap.any(-1) & (centre[..., 2] + axes[..., 2, :].abs().sum(-1) > NEAR)
    nearest = _pack_depth_and_index(centre.new_full((len(shape) * rows * columns, TILE_SIDE, TILE_SIDE), FAR), 0)
    trace = compile_cached(_trace_tiles) if compiled else _trace_tiles
    for shape_id, intersect in _INTERSECTORS.items():
        frame, solid = (in_view & (shape == shape_id)).nonzero().T
        pair, row, column = (row_overlap[frame, solid, :, None] & column_overlap[frame, solid, None]).nonzero().T
        if not len(pair):
            continue
        frame, solid = frame[pair], solid[pair]
        hits = trace(intersect, origin[frame, solid], to_local[frame, solid], row, column, solid)
        tile = (frame * rows + row) * columns + column
        nearest.scatter_reduce_(0, tile[:, None, None].expand_as(hits), hits, "amin")
    nearest = rearrange(nearest, "(f r c) y x -> f (r y) (c x)", r=rows, c=columns)[:, : size[1], : size[0]]
    return (nearest >> 32).int().view(torch.float32), nearest & 0xFFFFFFFF


def _compute_tile_overlap(centre: Tensor, axes: Tensor, axis: int, tile_count: int) -> Bool[Tensor, "F P count"]:
    """Return whether each solid's bounding box overlaps each column (`axis` 0) or row (`axis` 1) of tiles."""
    lines = torch.arange(tile_count + 1, device=centre.device) * TILE_SIDE
    offset = centre[..., axis, None] - lines * centre[..., 2, None]
    radius = (axes[..., axis, :, None] - lines * axes[..., 2, :, None]).abs().sum(-2)
    return (offset > -radius)[..., :-1] & (offset < radius)[..., 1:]


def _pack_depth_and_index(depth: Tensor, solid: Tensor | int) -> Tensor:
    """Positive floats sort like their bit patterns, so one minimum gives both the depth and the solid index."""
    return depth.view(torch.int32).long() << 32 | solid


def _trace_tiles(
    intersect: Callable[[Triple, Triple], Tensor],
    origin: Tensor,
    to_local: Tensor,
    row: Tensor,
    column: Tensor,
    solid: Tensor,
) -> Int[Tensor, "N TILE TILE"]:
    offsets = torch.arange(TILE_SIDE, device=origin.device) + 0.5
    x, y = column[:, None, None] * TILE_SIDE + offsets, row[:, None, None] * TILE_SIDE + offsets[:, None]
    ox, oy, oz = origin.T[..., None, None]
    dx, dy, dz = (m[0] * x + (m[1] * y + m[2]) for m in to_local.permute(1, 2, 0)[..., None, None])
    depth = intersect((ox, oy, oz), (dx, dy, dz))
    return _pack_depth_and_index(torch.where(depth > NEAR, depth, FAR), solid[:, None, None])


# The intersectors return the depth at which rays enter a unit shape; a miss is NaN, non-positive or FAR.


def _intersect_slab(origin: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    inverse_direction = (direction + 1e-20).reciprocal()
    middle, half = -origin * inverse_direction, inverse_direction.abs()
    return middle - half, middle + half


def _intersect_unit_sphere(origin: tuple[Tensor, ...], direction: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """Return the entry and exit depths in 2D or 3D, computed from the closest approach to preserve precision."""
    squared_norm = _compute_dot(direction, direction)
    middle = -_compute_dot(origin, direction) / squared_norm
    closest = _advance_ray(origin, direction, middle)
    half = ((1 - _compute_dot(closest, closest)) / squared_norm).sqrt()
    return middle - half, middle + half


def _compute_dot(a: tuple[Tensor, ...], b: tuple[Tensor, ...]) -> Tensor:
    total = a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        total = total.addcmul(x, y)
    return total


def _advance_ray(origin: tuple[Tensor, ...], direction: tuple[Tensor, ...], depth: Tensor) -> tuple[Tensor, ...]:
    return tuple(o.addcmul(d, depth) for o, d in zip(origin, direction, strict=True))


def _intersect_intervals(*intervals: tuple[Tensor, Tensor]) -> Tensor:
    enter, leave = intervals[0]
    for start, end in intervals[1:]:
        enter, leave = enter.maximum(start), leave.minimum(end)
    return enter * (leave - enter).sign().clamp(min=0)


def _intersect_box(origin: Triple, direction: Triple) -> Tensor:
    return _intersect_intervals(*(_intersect_slab(o, d) for o, d in zip(origin, direction, strict=True)))


def _intersect_ball(origin: Triple, direction: Triple) -> Tensor:
    return _intersect_unit_sphere(origin, direction)[0]


def _intersect_tube(origin: Triple, direction: Triple) -> Tensor:
    cylinder = _intersect_unit_sphere(origin[::2], direction[::2])
    return _intersect_intervals(cylinder, _intersect_slab(origin[1], direction[1]))


def _intersect_cone(origin: Triple, direction: Triple) -> Tensor:
    """Intersect x^2 + z^2 = ((1 - y) / 2)^2. The base is open, so the inside is visible from below."""
    middle = -_compute_dot(origin, direction) / _compute_dot(direction, direction)
    x, y, z = _advance_ray(origin, direction, middle)
    dx, dy, dz = direction
    radius, radius_slope = (1 - y) / 2, -dy / 2
    a = dx * dx + dz * dz - radius_slope * radius_slope
    b = x * dx + z * dz - radius * radius_slope
    root = (b * b - a * (x * x + z * z - radius * radius)).sqrt()
    steps = ((-b - root) / a, (-b + root) / a)
    outside, inside = (torch.where((y + dy * step).abs() < 1, middle + step, FAR) for step in steps)
    return outside.minimum(inside)


def _intersect_leaves(origin: Triple, direction: Triple) -> Tensor:
    depths = _intersect_unit_sphere(origin, direction)
    front, back = (torch.where(_is_leaf(*_advance_ray(origin, direction, depth)), depth, FAR) for depth in depths)
    return front.minimum(back)


def _is_leaf(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    a = (7 * x + 2 * (9 * y).sin()).sin()
    b = (8 * y + 2 * (11 * z).sin()).sin()
    return a + b + (9 * z + 2 * (10 * x).sin()).sin() > 0.1


def _intersect_facet(origin: Triple, direction: Triple) -> Tensor:
    depth = -origin[2] / direction[2]
    x, y = _advance_ray(origin[:2], direction[:2], depth)
    # Adjacent facets overlap slightly, so that rounding leaves no cracks.
    return torch.where((x.minimum(y) + 1).minimum(-x - y) > -1e-3, depth, FAR)


_INTERSECTORS = {
    Shape.BOX: _intersect_box,
    Shape.BALL: _intersect_ball,
    Shape.TUBE: _intersect_tube,
    Shape.CONE: _intersect_cone,
    Shape.LEAVES: _intersect_leaves,
    Shape.FACET: _intersect_facet,
}
