"""Procedural clips with articulated moving subjects and exact motion masks, for training motion segmentation."""

from ugg4d.data.procedural.dynamic.clip import DynamicClip, render_dynamic_clip

__all__ = ["DynamicClip", "render_dynamic_clip"]
