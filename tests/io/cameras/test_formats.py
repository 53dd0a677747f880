import json

import numpy as np
import pytest
from evo.core.trajectory import PoseTrajectory3D
from evo.tools import file_interface

from tests.io.sample_files import (
    INTRINSICS,
    format_table,
    format_tum,
    make_random_poses,
    make_transforms_record,
    write_colmap,
)
from ugg4d.geometry.distortion import Distortion
from ugg4d.io.cameras import read_cameras, scale_intrinsics_to_frames
from ugg4d.runtime.errors import UserError

C2W = make_random_poses(3)
W2C = np.linalg.inv(C2W)
NAMES = ["a 2.jpg", "a 10 #1.jpg", "写真.jpg"]


def write_file(path, text):
    path.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return path


def assert_poses(records, expected=C2W):
    np.testing.assert_allclose(records.c2w, expected, atol=1e-9)


@pytest.mark.parametrize("writer", ["write_text", "write_binary"])
def test_colmap_reader_matches_pycolmap_output(tmp_path, writer):
    pycolmap = pytest.importorskip("pycolmap")
    dataset = pycolmap.SyntheticDatasetOptions(num_rigs=2, num_frames_per_rig=2, num_points3D=10)
    model = pycolmap.synthesize_dataset(dataset)
    (tmp_path / "sparse/0").mkdir(parents=True)
    getattr(model, writer)(tmp_path / "sparse/0")
    for source in (tmp_path, tmp_path / "sparse", next((tmp_path / "sparse/0").glob("images.*"))):
        records = read_cameras(source)
        assert len(records) == model.num_images()
        for image in model.images.values():
            row, camera = records.names.index(image.name), image.camera
            np.testing.assert_allclose(records.c2w[row, :3], image.cam_from_world().inverse().matrix(), atol=1e-9)
            np.testing.assert_array_equal(records.intrinsics[row], camera.calibration_matrix())
            assert records.distortion[row] == Distortion("SIMPLE_RADIAL", (camera.params[3],))


def test_colmap_text_is_sorted_by_name_and_tolerates_editing(tmp_path):
    write_colmap(tmp_path, C2W[::-1], NAMES[::-1])
    clean = (tmp_path / "images.txt").read_text("utf-8")
    for text in (clean, clean.replace("\n\n", "\n"), "\ufeff" + clean.replace("\n", " \r\n\r\n# note\r\n")):
        (tmp_path / "images.txt").write_bytes(text.encode())
        records = read_cameras(tmp_path)
        assert_poses(records)
        assert records.names == tuple(NAMES)
        np.testing.assert_array_equal(records.intrinsics, [INTRINSICS] * 3)
        assert not any(records.distortion)


def test_tum_and_kitti_readers_match_evo_output(tmp_path):
    times = 1305031098.6659 + np.arange(3) / 30
    trajectory = PoseTrajectory3D(poses_se3=list(C2W), timestamps=times)
    # A trajectory may use COLMAP's file name.
    file_interface.write_tum_trajectory_file(tmp_path / "cameras.txt", trajectory)
    file_interface.write_kitti_poses_file(tmp_path / "00.txt", trajectory)
    np.savetxt(tmp_path / "times.txt", times)
    for name in ("cameras.txt", "00.txt"):
        records = read_cameras(tmp_path / name)
        assert_poses(records)
        np.testing.assert_array_equal(records.timestamps, times)


def test_lost_tracking_rows_become_nan(tmp_path):
    records = read_cameras(write_file(tmp_path / "a.txt", format_tum(C2W[:1], [0]) + "1 0 0 0 0 0 0 0\n2" + " nan" * 7))
    assert np.isnan(records.c2w).any((1, 2)).tolist() == [False, True, True]


def test_geo4d_trajectory_is_scalar_first_with_frame_indices(tmp_path):
    c2w, path = W2C[0] @ C2W, tmp_path / "pred_traj.txt"
    w_first = PoseTrajectory3D(poses_se3=list(c2w), timestamps=np.arange(3.0)).orientations_quat_wxyz
    rows = np.c_[np.arange(3.0), c2w[:, :3, 3], w_first]
    records = read_cameras(write_file(path, format_table(rows)))
    assert_poses(records, c2w)
    assert records.timestamps is None
    # A file of the same name from another program is ambiguous, and needs a header.
    for text, header in [
        (format_tum(c2w, [0, 1, 2]), "time tx ty tz qx qy qz qw"),
        (format_table(rows * [0.1, *[1] * 7]), "frame tx ty tz qw qx qy qz"),
    ]:
        with pytest.raises(UserError, match=f"w first.*w last.*{header}"):
            read_cameras(write_file(path, text))
        assert_poses(read_cameras(write_file(path, f"{header}\n{text}")), c2w)


def test_tartanair_axes_are_converted_and_require_the_file_name(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drone")
    right, down, forward, centre = read_cameras(write_file(directory / "pose_left.txt", "1 2 3 0 0 0 1")).c2w[0, :3].T
    np.testing.assert_array_equal([forward, right, down, centre], [*np.eye(3), [1, 2, 3]])
    with pytest.raises(UserError, match="camera axes are ambiguous"):
        read_cameras(write_file(directory / "poses.txt", "1 2 3 0 0 0 1"))


def test_realestate10k_gives_poses_timestamps_and_normalised_intrinsics(tmp_path):
    rows = [[1e6 * i, 0.5, 1.0, 0.5, 0.25, 0, 0, *w2c[:3].flat] for i, w2c in enumerate(W2C)]
    records = read_cameras(write_file(tmp_path / "a.txt", "https://example.com/watch?v=a\n" + format_table(rows)))
    assert_poses(records)
    assert records.timestamps.tolist() == [0, 1, 2]
    np.testing.assert_allclose(
        scale_intrinsics_to_frames(records, (200, 100))[0], [[100, 0, 100], [0, 100, 25], [0, 0, 1]]
    )


def test_virtual_kitti_and_sintel_shift_pixel_centres_by_half(tmp_path):
    rows = [[i, 0, *w2c.flat] for i, w2c in enumerate(W2C)]
    intrinsics_table = format_table([[i, 0, 60, 61, 32.5, 23] for i in range(3)])
    write_file(tmp_path / "extrinsic.txt", "frame cameraID r1,1 r1,2 0 0 0 1\n" + format_table(rows))
    write_file(tmp_path / "intrinsic.txt", "frame cameraID K[0,0] K[1,1] K[0,2] K[1,2]\n" + intrinsics_table)
    (tmp_path / "sintel").mkdir()
    for i, w2c in enumerate(W2C):
        numbers = np.array([60, 0, 32.5, 0, 61, 23, 0, 0, 1, *w2c[:3].flat], "<f8")
        (tmp_path / f"sintel/frame_{i}.cam").write_bytes(np.float32(202021.25).tobytes() + numbers.tobytes())
    for name in ("extrinsic.txt", "intrinsic.txt", "sintel"):
        records = read_cameras(tmp_path / name)
        assert_poses(records)
        np.testing.assert_array_equal(records.intrinsics, [INTRINSICS] * 3)


def test_transforms_json_variants_are_parsed(tmp_path):
    def load_transforms(record):
        records = read_cameras(write_file(tmp_path / "transforms.json", record))
        assert_poses(records)
        return records

    def make_record(**intrinsics):
        return make_transforms_record(C2W[::-1], ["./train/r_10", "./train/r_2", "./train/r_1"], **intrinsics)

    pinhole = {"fl_x": 120, "fl_y": 122, "cx": 66, "cy": 47, "w": 128.0, "h": 96.0}
    nerfstudio = load_transforms(make_record(**pinhole, camera_model="OPENCV", k1=0.1, p2=0.2))
    np.testing.assert_allclose(scale_intrinsics_to_frames(nerfstudio, (64, 48))[0], INTRINSICS)
    assert nerfstudio.distortion[0] == Distortion("OPENCV", (0.1, 0, 0, 0.2, 0, 0, 0, 0))
    assert load_transforms(make_record(**pinhole, is_fisheye=True)).distortion[0] == Distortion(
        "OPENCV_FISHEYE", (0, 0, 0, 0)
    )

    per_frame = make_record(**pinhole)
    per_frame["frames"][0]["fl_x"] = 200
    assert load_transforms(per_frame).intrinsics[:, 0, 0].tolist() == [120, 120, 200]

    blender = load_transforms(make_record(camera_angle_x=np.pi / 2))
    np.testing.assert_allclose(scale_intrinsics_to_frames(blender, (64, 48))[0], [[32, 0, 32], [0, 32, 24], [0, 0, 1]])
    assert load_transforms(make_record()).intrinsics is None


def test_arrays_in_files_and_memory_are_read_exactly(tmp_path):
    np.savez(tmp_path / "a.npz", c2w=C2W, intrinsics=INTRINSICS, image_size=(64, 48), notes=np.array(None))
    np.save(tmp_path / "a.npy", C2W[:, :3])
    np.savetxt(tmp_path / "lines.txt", C2W.reshape(-1, 16))
    np.savetxt(tmp_path / "blocks.txt", C2W.reshape(-1, 4))
    write_file(tmp_path / "clip.json", {"c2w": C2W.tolist(), "K": INTRINSICS.tolist(), "metric": True})
    for source in (*tmp_path.iterdir(), C2W, list(C2W), dict(enumerate(C2W)), {"c2w": C2W.tolist()}):
        np.testing.assert_array_equal(read_cameras(source).c2w, C2W)
    np.savetxt(tmp_path / "K.txt", INTRINSICS)
    for source in (tmp_path / "K.txt", tmp_path / "a.npz", INTRINSICS, {"intrinsics": [INTRINSICS]}):
        records = read_cameras(source)
        np.testing.assert_array_equal(scale_intrinsics_to_frames(records, (64, 48))[0], INTRINSICS)
        assert records.shared_intrinsics


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "1 2 3 4 5", "5 numbers per line, but TUM has 8"),
        ("a.txt", "0 1 2 3 4 5 6 7", "quaternion of camera 1 has length"),
        ("a.txt", format_table(C2W.swapaxes(1, 2).reshape(-1, 16)), "camera 1 has a pose that is not"),
        ("a.json", {"w2c": []}, "needs c2w, intrinsics or both, and has w2c"),
        ("a.json", make_transforms_record(C2W * 2, NAMES), "camera 'a 2.jpg' has a pose that is not"),
        ("a.json", make_transforms_record(C2W, NAMES, camera_angle_x=50), "not in radians"),
        ("a.npz", "not a zip", "cannot be read as cameras"),
        ("images.txt", "1 1 0 0 0 0 0 0 1 a.jpg", "cameras.txt is not in the same directory"),
        ("cameras.txt", "1 PINHOLE 64 48 60", "has 4 parameters, not 1"),
        ("cameras.txt", "1 EQUIRECTANGULAR 64 32 64 32", "EQUIRECTANGULAR is not supported"),
    ],
    ids=range(10),
)
def test_invalid_camera_file_error_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_cameras(write_file(tmp_path / name, content))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"intrinsic": INTRINSICS}, "did you mean intrinsics"),
        ({"distortion": [0.1]}, "no key 'distortion'"),
        ({"K": INTRINSICS, "intrinsics": INTRINSICS}, "only one"),
    ],
)
def test_unknown_or_duplicate_mapping_key_is_rejected(extra, message):
    with pytest.raises(UserError, match=message):
        read_cameras({"c2w": C2W} | extra)


def test_npz_allows_extra_keys_but_rejects_misspelt_ones(tmp_path):
    np.savez(tmp_path / "a.npz", c2w=C2W, depth=np.ones(3))
    assert_poses(read_cameras(np.load(tmp_path / "a.npz")))
    np.savez(tmp_path / "a.npz", c2w=C2W, Intrinsic=INTRINSICS)
    with pytest.raises(UserError, match="only under the name intrinsics"):
        read_cameras(tmp_path / "a.npz")


def test_pickled_arrays_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", c2w=np.array([{}]))
    with pytest.raises(UserError, match="array of object"):
        read_cameras(tmp_path / "a.npz")


@pytest.mark.parametrize("key", ["fl_x", "fl_y", "cx", "cy"])
def test_null_intrinsic_is_rejected_instead_of_defaulted(tmp_path, key):
    pinhole = {"fl_x": 120, "fl_y": 122, "cx": 66, "cy": 47, "w": 128, "h": 96}
    record = make_transforms_record(C2W[:1], ["a.png"], **pinhole | {key: None})
    with pytest.raises(UserError, match=f'"{key}" is null'):
        read_cameras(write_file(tmp_path / "transforms.json", json.dumps(record)))
