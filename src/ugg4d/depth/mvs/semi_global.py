"""Semi-global matching (Hirschmüller 2008) over labels that are offsets from a surface.

Keeping a label follows that surface's slant at no cost (Scharstein, Taniai and Sinha 2017).
"""

import numpy as np

from ugg4d.runtime.array_types import Float, Int, Map, UInt8
from ugg4d.runtime.kernels import kernel

_INFINITE_COST = 8000


@kernel
def match_semi_global(
    costs: UInt8[np.ndarray, "H W K"],
    label_costs: Int[np.ndarray, " K"],
    jumps: Int[np.ndarray, "2 H W"],
    jump_costs: Float[np.ndarray, "2 H W"],
    slope_cost: int,
) -> tuple[Map, Map, Map]:
    """Return each pixel's subpixel label, its data cost at that label, and its mean data cost over all labels.

    `jumps` holds the surface's discontinuity, in labels, from each pixel's left and upper neighbour. `jump_costs`
    penalises a label that differs from that neighbour's by more than one, and `slope_cost` by exactly one.
    """
    height, width, count = costs.shape
    totals = np.zeros(costs.shape, np.int16)
    data_cost = np.empty((width, count), np.int16)
    columns, row = np.empty((width, count + 2), np.int16), np.empty((1, count + 2), np.int16)
    scratch = np.full(count + 2, _INFINITE_COST, np.int16)
    for direction in (1, -1):
        columns[:] = 0
        for y in np.arange(height)[::direction]:
            row[:] = 0
            for x in range(width):
                for k in range(count):
                    data_cost[x, k] = costs[y, x, k] + label_costs[k]
            v = min(y + (direction < 0), height - 1)
            for x in np.arange(width)[::direction]:
                u = min(x + (direction < 0), width - 1)
                for axis in range(2):
                    paths, index = (columns, x) if axis else (row, 0)
                    shift = direction * (jumps[1, v, x] if axis else jumps[0, y, u])
                    jump = np.int16(jump_costs[1, v, x] if axis else jump_costs[0, y, u])
                    min_cost = np.int16(_INFINITE_COST)
                    for k in range(count):
                        scratch[k + 1] = paths[index, k + 1]
                        min_cost = min(min_cost, paths[index, k + 1])
                    if shift:
                        for k in range(count):
                            scratch[k + 1] = paths[index, k + shift + 1] if 0 <= k + shift < count else _INFINITE_COST
                    ceiling, slope = np.int16(min_cost + jump), np.int16(slope_cost)
                    for k in range(count):
                        adjacent = np.int16(min(scratch[k], scratch[k + 2]) + slope)
                        path = np.int16(min(min(scratch[k + 1], adjacent), ceiling) - min_cost + data_cost[x, k])
                        paths[index, k + 1] = path
                        totals[y, x, k] += path
    return _select_labels(totals, costs)


@kernel
def _select_labels(totals: np.ndarray, costs: np.ndarray) -> tuple[Map, Map, Map]:
    height, width, count = costs.shape
    labels, best_cost, mean_cost = np.empty((3, height, width), np.float32)
    for y in range(height):
        for x in range(width):
            packed, total = np.int32(2**30), np.int32(0)
            for k in range(count):
                packed = min(packed, np.int32(totals[y, x, k] * 1024 + k))
                total = np.int32(total + costs[y, x, k])
            best = packed % 1024
            labels[y, x], best_cost[y, x], mean_cost[y, x] = best, costs[y, x, best], total / count
            if 0 < best < count - 1:
                before, centre, after = totals[y, x, best - 1], totals[y, x, best], totals[y, x, best + 1]
                labels[y, x] += (before - after) / max(2 * (max(before, after) - centre), 1)
    return labels, best_cost, mean_cost
