"""The counts and warnings that an export returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportSummary:
    frames: int | None = None
    cameras: int | None = None
    points: int | None = None
    faces: int | None = None
    splats: int | None = None
    matched_points: int | None = None
    """COLMAP only: the number of points observed in more than one image."""
    track_length: float | None = None
    """The mean number of observations of a matched point."""
    reprojection_error: float | None = None
    """The mean over the matched points, in pixels. None if there are none."""
    left_out: tuple[int, ...] = ()
    """The frames that were not exported: those of other shots, and untrusted ones."""
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        counts = {"frame": self.frames, "camera": self.cameras, "point": self.points}
        counts |= {"face": self.faces, "splat": self.splats}
        text = ", ".join(f"{n:,} {name}{'s' * (n != 1)}" for name, n in counts.items() if n is not None)
        if self.reprojection_error is not None:
            error = f"{self.reprojection_error:.2f} px"
            matched = f"{self.matched_points:,} points, each matched in {self.track_length:.1f} images on average"
            return f"{text}; mean reprojection error {error} over {matched}"
        if self.matched_points == 0:
            return f"{text}; no reprojection error, as no point was matched between images"
        return text
