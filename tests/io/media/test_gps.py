import numpy as np
import PIL.Image
import pytest
from PIL.ExifTags import GPS, IFD
from PIL.TiffImagePlugin import IFDRational

from ugg4d.io.inputs import read_observation


def read_offsets(directory, *fixes):
    for index, tags in enumerate(fixes):
        exif = PIL.Image.Exif()
        exif.get_ifd(IFD.GPSInfo).update({GPS[f"GPS{name}"]: value for name, value in tags.items()})
        PIL.Image.new("RGB", (64, 48)).save(directory / f"{index}.jpg", exif=exif)
    return read_observation(directory).gps_offsets


def test_gps_offsets_are_metric_across_equator_and_date_line(tmp_path):
    second, nearly_half = (0, 0, 1), (179, 59, 59)
    offsets = read_offsets(
        tmp_path,
        {"Latitude": second, "LatitudeRef": "S", "Longitude": nearly_half, "Altitude": 3, "AltitudeRef": 1},
        {
            "Latitude": second,
            "LatitudeRef": "N",
            "Longitude": nearly_half,
            "LongitudeRef": "W",
            "Altitude": 4,
        },
    )
    # At the equator a second of longitude is 30.92 m, and one of latitude 30.72 m.
    np.testing.assert_allclose(offsets[1] - offsets[0], [61.84, 61.43, 7], atol=0.02)
    assert np.abs(offsets).max() < 62


@pytest.mark.parametrize(
    "void",
    [
        {},
        {"Latitude": (0, 0, 0), "Longitude": (0, 0, 0)},
        {"Latitude": (IFDRational(0, 0),) * 3, "Longitude": (8, 0, 0)},
        {"Latitude": (47, 0, 0), "Longitude": (8, 0, 0), "Status": "V"},
    ],
)
def test_void_gps_fix_is_nan(tmp_path, void):
    assert read_offsets(tmp_path, void) is None
    offsets = read_offsets(tmp_path, void, {"Latitude": (47, 0, 0), "Longitude": (8, 0, 0)})
    np.testing.assert_array_equal(offsets, [[np.nan] * 3, [0, 0, np.nan]])
