"""The binary glTF container."""

import json
import struct
from typing import Any

import numpy as np

_FLOAT, _UNSIGNED_INT = 5126, 5125


class Buffer:
    """The binary chunk, with its buffer views and accessors."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.views: list[dict[str, Any]] = []
        self.accessors: list[dict[str, Any]] = []

    def add_accessor(self, values: np.ndarray, *, indices: bool = False) -> int:
        """Append [N] or [N,k] `values`, and return the index of their accessor."""
        rows = values.astype("<u4" if indices else "<f4").reshape(len(values), -1)
        accessor = {
            "bufferView": self.add_view(rows.tobytes()),
            "componentType": _UNSIGNED_INT if indices else _FLOAT,
            "count": len(rows),
            "type": "SCALAR" if values.ndim == 1 else f"VEC{rows.shape[1]}",
        }
        self.accessors.append(accessor | {"min": rows.min(0).tolist(), "max": rows.max(0).tolist()})
        return len(self.accessors) - 1

    def add_view(self, data: bytes) -> int:
        """Append `data`, and return the index of its buffer view."""
        self.views.append({"buffer": 0, "byteOffset": len(self.data), "byteLength": len(data)})
        self.data += data + bytes(-len(data) % 4)
        return len(self.views) - 1


def pack_glb(document: dict[str, Any], buffer: Buffer) -> bytes:
    """Encode a GLB file whose scene root is the first node of `document`."""
    head = {"asset": {"version": "2.0", "generator": "ugg4d"}, "scene": 0, "scenes": [{"nodes": [0]}]}
    layout = {"accessors": buffer.accessors, "bufferViews": buffer.views}
    text = json.dumps(head | document | layout | {"buffers": [{"byteLength": len(buffer.data)}]}).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text
    chunks += struct.pack("<I4s", len(buffer.data), b"BIN") + buffer.data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks
