import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.io.sample_files import make_random_poses
from ugg4d.io.cameras import read_cameras
from ugg4d.runtime.errors import UserError

C2W, TIMES = make_random_poses(3), np.array([0.5, 0.75, 1])
COLUMNS = {
    **dict(zip("XYZ", C2W[:, :3, 3].T, strict=True)),
    **dict(zip("xyzw", Rotation.from_matrix(C2W[:, :3, :3]).as_quat().T, strict=True)),
    "t": TIMES,
    "m": 1000 * TIMES,
    "n": [0, 10, 20],
    "a": ["ok", "12", ""],
}


def read_table_cameras(directory, header, order, delimiter=" ", name="a.txt"):
    """`order` has a letter of COLUMNS for each column: XYZ is the position, and xyzw the quaternion."""
    rows = zip(*(COLUMNS[letter] for letter in order), strict=True)
    (directory / name).write_text("\n".join([header, *(delimiter.join(map(str, row)) for row in rows)]))
    return read_cameras(directory / name)


@pytest.mark.parametrize(
    ("header", "order", "delimiter"),
    [
        (
            "Time,Position X,Position Y,Position Z,Rotation W,Rotation X,Rotation Y,Rotation Z",
            "tXYZwxyz",
            ",",
        ),
        (
            "Time Position X Position Y Position Z Rotation W Rotation X Rotation Y Rotation Z",
            "tXYZwxyz",
            " ",
        ),
        ("time x y z w x y z", "tXYZwxyz", " "),
        ("time x y z w x y z", "txyzwXYZ", " "),
        ("t x y z x y z w", "tXYZxyzw", " "),
        ("t,x,y,z,q0,q1,q2,q3", "tXYZwxyz", ","),
        ("Zeit;X;Y;Z;qr;qi;qj;qk", "tXYZwxyz", ";"),
        ("# timestamp tx ty tz qw qx qy qz", "tXYZwxyz", " "),
        ("time,x,y,z,q_w,q_x,q_y,q_z", "tXYZwxyz", " "),
        ("# columns: time x y z qw qx qy qz\n# saved on Monday", "tXYZwxyz", " "),
        ("# ts px py pz qw qx qy qz (camera to world)", "tXYZwxyz", " "),
        ("# time, position (xyz), quaternion (wxyz)", "tXYZwxyz", " "),
        ("# quaternions are w, x, y, z", "tXYZwxyz", " "),
        ("quatW\tquatX\tquatY\tquatZ\tposZ\tposY\tposX\tTime (ms)", "wxyzZYXm", "\t"),
        (",stamp,pose.position.x,pose.position.y,pose.position.z,rw,rx,ry,rz,Note", "ntXYZwxyza", ","),
        (
            "#timestamp [ms], p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], "
            "q_RS_z [], v_RS_R_x [m s^-1], v_RS_R_y [m s^-1], v_RS_R_z [m s^-1], b_w_RS_S_x [rad s^-1]",
            "mXYZwxyznnnn",
            ",",
        ),
        ("# this is the path of my first flight", "tXYZxyzw", " "),
        ("# axes: x right, y down, z forward", "tXYZxyzw", " "),
        ("Flight 2,,,,,,,", "tXYZxyzw", ","),
    ],
)
def test_header_variants_give_poses_and_timestamps(tmp_path, header, order, delimiter):
    cameras = read_table_cameras(tmp_path, header, order, delimiter)
    np.testing.assert_allclose(cameras.c2w, C2W, atol=1e-9)
    np.testing.assert_allclose(cameras.timestamps, TIMES)


@pytest.mark.parametrize(
    "header",
    [
        "t x y z q1 q2 q3 q4",
        "a b c d e f g h",
        "# time x y z roll pitch yaw quality",
        "# time x y z axis_x axis_y axis_z angle",
        "time x y z qx qx qz qw",
        "# time x y z qw qx qy qz qw qx",
    ],
)
def test_ambiguous_header_is_rejected(tmp_path, header):
    with pytest.raises(UserError, match="cannot parse the header"):
        read_table_cameras(tmp_path, header, "tXYZwxyz")


def test_frame_column_is_not_a_timestamp(tmp_path):
    assert read_table_cameras(tmp_path, "frame x y z qx qy qz qw", "nXYZxyzw").timestamps is None


def test_tartanair_uses_header_column_order(tmp_path):
    cameras = read_table_cameras(tmp_path, "x y z qw qx qy qz", "XYZwxyz", name="pose_left.txt")
    np.testing.assert_allclose(cameras.c2w, C2W[..., [1, 2, 0, 3]], atol=1e-9)


def test_column_major_matrix_header_is_rejected(tmp_path):
    names = np.array([[f"m{row}{column}" for column in range(4)] for row in range(4)])
    np.savetxt(tmp_path / "a.txt", C2W.reshape(-1, 16), header=" ".join(names.flat))
    np.testing.assert_array_equal(read_cameras(tmp_path / "a.txt").c2w, C2W)
    np.savetxt(tmp_path / "a.txt", C2W.reshape(-1, 16), header=" ".join(names.T.flat))
    with pytest.raises(UserError, match="cannot parse the header"):
        read_cameras(tmp_path / "a.txt")
