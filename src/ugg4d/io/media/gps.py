"""EXIF GPS fixes, converted to relative offsets. The absolute location is discarded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL.ExifTags import GPS

from ugg4d.runtime.array_types import Points

type GpsFix = tuple[float, float, float]
"""Latitude and longitude in degrees, and altitude in metres. NaN where unknown."""

_EQUATOR_RADIUS, _ECCENTRICITY_SQUARED = 6378137.0, 6.69438e-3  # WGS 84


def read_gps_fix(tags: Mapping[int, Any]) -> GpsFix:
    south = str(tags.get(GPS.GPSLatitudeRef)).startswith("S")
    west = str(tags.get(GPS.GPSLongitudeRef)).startswith("W")
    latitude = _parse_sexagesimal(tags.get(GPS.GPSLatitude)) * (-1 if south else 1)
    longitude = _parse_sexagesimal(tags.get(GPS.GPSLongitude)) * (-1 if west else 1)
    # A receiver without a fix writes status V (void) or zero coordinates.
    if tags.get(GPS.GPSStatus) == "V" or not (0 < abs(latitude) + abs(longitude) <= 270):
        return np.nan, np.nan, np.nan
    below_sea = tags.get(GPS.GPSAltitudeRef) in (1, b"\1")
    return latitude, longitude, _parse_sexagesimal(tags.get(GPS.GPSAltitude)) * (-1 if below_sea else 1)


def compute_enu_offsets(fixes: Sequence[GpsFix]) -> Points | None:
    """Return [T,3] metres east, north and up from the most central fix: NaN where unknown, None if all are."""
    degrees, altitude = np.array(fixes)[:, :2], np.array(fixes)[:, 2]
    if np.isnan(degrees).all():
        return None
    (sin_lat, sin_lon), (cos_lat, cos_lon) = np.sin(np.radians(degrees.T)), np.cos(np.radians(degrees.T))
    normals = np.column_stack([cos_lat * cos_lon, cos_lat * sin_lon, sin_lat])
    radii = _EQUATOR_RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * sin_lat**2)
    on_ellipsoid = radii[:, None] * normals * (1, 1, 1 - _ECCENTRICITY_SQUARED)
    origin = np.nanargmin(np.linalg.norm(normals - np.nanmedian(normals, axis=0), axis=1))
    east = np.array([-sin_lon[origin], cos_lon[origin], 0])
    offsets = (on_ellipsoid - on_ellipsoid[origin]) @ np.stack([east, np.cross(normals[origin], east)], 1)
    return np.column_stack([offsets, altitude - altitude[np.isfinite(altitude).argmax()]])


def _parse_sexagesimal(value: Any) -> float:
    """Parse one number, or (degrees, minutes, seconds)."""
    try:
        parts = np.array(value, float).ravel()[:3]
    except (TypeError, ValueError):
        return np.nan
    return float(parts @ 60.0 ** -np.arange(len(parts))) if np.isfinite(parts).all() else np.nan
