"""Rolling shutter: the lines of a frame are exposed in sequence, while the image moves."""

import numpy as np

from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.matching.flow_chain import FlowChain
from ugg4d.runtime.array_types import Float

type Shutter = Float[np.ndarray, "*T 3 3"]
"""Maps a pixel's offset (x, y, 1) from the principal point to its x and y velocity, in pixels per frame, and to its
exposure time, from -0.5 to 0.5 of the readout time.
"""


def estimate_shutter(chain: FlowChain, frame: int) -> Shutter:
    """Fit an affine velocity field to the optical flow. Readout is assumed to run along the short side."""
    subsample = np.s_[4::8, 4::8]
    neighbours = [i for i in (frame - 1, frame + 1) if 0 <= i < len(chain) and not chain.tracking_lost[min(frame, i)]]
    if not neighbours:
        return np.zeros((3, 3))
    size = chain.views.get_size(frame)
    velocities = [2 * (i - frame) * chain.compute_flow(frame, i)[subsample].reshape(-1, 2) for i in neighbours]
    offsets = (2 * make_pixel_centres(chain.views.get_map_size(frame))[subsample] - np.divide(size, 2)).reshape(-1, 2)
    design, velocity = np.column_stack([offsets, np.ones(len(offsets))]), np.mean(velocities, axis=0)
    weight = np.ones(len(design))
    for _ in range(5):  # reweighting towards the L1 fit, which is robust to moving objects
        affine = np.linalg.solve(design.T * weight @ design, design.T * weight @ velocity)
        weight = 1 / (np.linalg.norm(design @ affine - velocity, axis=1) + 0.1)
    width, height = size
    return np.vstack([affine.T, (1 / width, 0, 0) if width < height else (0, 1 / height, 0)])
