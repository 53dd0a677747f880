"""Random scenes with exact depth, cameras and flow, ray cast in PyTorch on any device."""

from ugg4d.data.procedural.batch import ProceduralBatch, render_shots
from ugg4d.data.procedural.benchmark import procedural_dataset
from ugg4d.data.procedural.clip import ProceduralClip, procedural_clip
from ugg4d.data.procedural.shots import Shot, random_shot

__all__ = [
    "ProceduralBatch",
    "ProceduralClip",
    "Shot",
    "procedural_clip",
    "procedural_dataset",
    "random_shot",
    "render_shots",
]
