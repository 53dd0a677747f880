"""Points and meshes as binary PLY."""

from pathlib import Path

import numpy as np

from ugg4d.fusion.point_cloud import PointCloud
from ugg4d.runtime.array_types import Int

POSITION, NORMAL, COLOUR = "x y z", "nx ny nz", "red green blue"


def write_ply(path: Path, cloud: PointCloud) -> None:
    write_elements(path, {POSITION: cloud.points, NORMAL: cloud.normals, COLOUR: cloud.colours})


def write_elements(path: Path, vertices: dict[str, np.ndarray], faces: Int[np.ndarray, "F 3"] | None = None) -> None:
    """Write `vertices`, which maps k space-separated property names to an [N,k] array, as uint8 or float32."""
    dtypes = {names: "u1" if values.dtype == np.uint8 else "<f4" for names, values in vertices.items()}
    rows = np.empty(len(vertices[POSITION]), [(n, dtypes[n], v.shape[1:]) for n, v in vertices.items()])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(rows)}"]
    for names, values in vertices.items():
        rows[names] = values
        header += [f"property {'uchar' if dtypes[names] == 'u1' else 'float'} {name}" for name in names.split()]
    face_rows = np.empty(0 if faces is None else len(faces), [("count", "u1"), ("corners", "<i4", 3)])
    if faces is not None:
        face_rows["count"], face_rows["corners"] = 3, faces
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    with path.open("wb") as file:
        file.writelines(["\n".join([*header, "end_header\n"]).encode(), rows.data, face_rows.data])
