import numpy as np
import pytest
import trimesh
from evo.tools.file_interface import read_tum_trajectory_file

from tests.wall_scene import BOARD_Z, WALL_Z, make_wall_scene, to_room_frame
from ugg4d.cli.main import main

TIMES = 1305031102.175304 + np.array([0, 0.03, 0.07, 0.2, 0.25, 0.3])


@pytest.fixture(scope="module")
def scene():
    return make_wall_scene(6, (64, 48), frame_shots=[0, 0, 1, 1, 1, 1], timestamps=TIMES)


@pytest.fixture
def result(scene, tmp_path):
    return scene.save(tmp_path / "my out")


@pytest.mark.parametrize(("shot_flags", "frames"), [([], slice(2, 6)), (["--shot", "0"], slice(0, 2))])
def test_tum_export_has_one_shot_with_source_timestamps(scene, result, capsys, shot_flags, frames):
    assert main(["export", str(result), "--to", "tum", *shot_flags]) == 0
    trajectory = read_tum_trajectory_file(result.with_suffix(".tum"))
    assert np.allclose(trajectory.poses_se3, scene.c2w[frames], atol=1e-9)
    assert np.abs(trajectory.timestamps - TIMES[frames]).max() < 1e-6
    assert f"leaves out shot {len(shot_flags) // 2}" in capsys.readouterr().err


def test_ply_export_loads_in_trimesh(result, capsys):
    assert main(["export", str(result), "--to", "ply", "-o", str(result.parent / "new" / "a.ply")]) == 0
    cloud = trimesh.load(result.parent / "new" / "a.ply")
    assert np.abs(to_room_frame(cloud.vertices)[:, 2:] - [WALL_Z, BOARD_Z]).min(1).max() < 1e-4
    assert cloud.colors[:, :3].std() > 20
    assert f"{len(cloud.vertices):,} points" in capsys.readouterr().out


@pytest.mark.parametrize("to", ["colmap", "nerfstudio", "glb"])
def test_existing_export_requires_overwrite(result, capsys, to):
    command = ["export", str(result), "--to", to]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 1, 0]
    assert ("reprojection error" in capsys.readouterr().out) == (to == "colmap")


def test_invalid_arguments_give_one_line_error(result, capsys):
    for arguments, message in [
        ([result / "nowhere", "--to", "ply"], "not a ugg4d result"),
        ([result, "--to", "ply", "--shot", "2"], "no shot 2"),
        ([result, "--to", "colmap", "-o", result, "--overwrite"], "is a result folder"),
        ([result, "--to", "glb", "-o", result.parent], "not a file"),
        ([result, "--to", "ply", "-o", result / "depth.npy", "--overwrite"], "did not put there"),
    ]:
        assert main(["export", *map(str, arguments)]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
