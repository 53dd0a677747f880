import io
from contextlib import nullcontext
from dataclasses import replace
from threading import Event
from time import sleep
from types import SimpleNamespace

import numpy as np
import pytest
import trimesh

from tests.photo_set_scene import MAIN_SHOT, OTHER_SHOT, make_photo_set_scene
from tests.wall_scene import BOARD_Z, MOVER_Z, ROOM_TO_WORLD, WALL_Z, make_candidates, make_wall_scene, to_room_frame
from ugg4d import Scene, UserError
from ugg4d.geometry.poses import make_poses, to_rotation_matrix, transform_points
from ugg4d.io.cameras import read_cameras
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Provenance
from ugg4d.viewer.app import Viewer
from ugg4d.viewer.flow_control import FlowControl
from ugg4d.viewer.framing import Framing, View, fit_overview
from ugg4d.viewer.path_editor import estimate_unobserved_fraction
from ugg4d.viewer.player import Video
from ugg4d.viewer.server import start_server


@pytest.fixture(scope="module")
def server():
    server = start_server("127.0.0.1", 0)
    yield server
    server.stop()


@pytest.fixture
def make_viewer(server, tmp_path):
    return lambda scene, generate=None: Viewer(server, scene, tmp_path / "out", generate)


def get_nodes(server):
    return server.scene._handle_from_node_name


def count_visible_points(server):
    clouds = (get_nodes(server)["/shot/static"], get_nodes(server)["/shot/moving"])
    return [len(cloud.points) * cloud.visible for cloud in clouds]


def set_controls(viewer, **values):
    for name, value in values.items():
        getattr(viewer.controls, name).value = value
    viewer.tick()


def connect_mock_client(server, monkeypatch):
    """Connect a client that never delays a frame."""
    monkeypatch.setattr(server, "get_clients", lambda: {0: "client"})
    monkeypatch.setattr(Framing, "update_clients", lambda _: None)
    monkeypatch.setattr(FlowControl, "on_frame_sent", lambda _: None)


def generate_along(viewer, keyframe_pose, length):
    viewer.path_editor.add_keyframe(keyframe_pose, viewer.shot_view.frame)
    set_controls(viewer, length=length)
    viewer.start_generating().join()
    viewer.tick()


def test_filters_select_static_moving_and_confident_points(server, make_viewer):
    scene = make_wall_scene()
    confidence = scene.maps.confidence[:]
    confidence[:, 24:] = 0.5
    viewer = make_viewer(replace(scene, maps=replace(scene.maps, confidence=Stack.wrap(confidence))))
    static, moving = count_visible_points(server)
    assert static > 10_000 and 300 < moving < 600
    for layers, expected in [("static only", [static, 0]), ("moving only", [0, moving])]:
        set_controls(viewer, layers=layers)
        assert count_visible_points(server) == expected
    set_controls(viewer, layers="this frame only")
    assert count_visible_points(server)[1] > 10_000
    set_controls(viewer, layers="static and moving", min_confidence=0.7)
    assert count_visible_points(server)[0] == pytest.approx(static / 2, rel=0.15)


def test_points_are_coloured_by_confidence_on_request(server, make_viewer):
    scene = make_wall_scene(2, (64, 48))
    confidence = np.broadcast_to(np.linspace(0.5, 1, 24, dtype=np.float16)[:, None], scene.maps.confidence.shape)
    viewer = make_viewer(replace(scene, maps=replace(scene.maps, confidence=Stack.wrap(confidence))))
    clouds = [get_nodes(server)[name] for name in ("/shot/static", "/shot/moving")]
    original_colours = clouds[0].colors.copy()
    set_controls(viewer, colouring="confidence")
    for cloud in clouds:  # Confidence rises downwards, and so does the colour map's green channel.
        assert np.corrcoef(cloud.points[:, 1] / cloud.points[:, 2], cloud.colors[:, 1])[0, 1] > 0.9
    assert viewer.controls.legend.visible
    set_controls(viewer, colouring="image")
    assert np.array_equal(clouds[0].colors, original_colours) and not viewer.controls.legend.visible


def test_mesh_replaces_static_points(server, make_viewer):
    pytest.importorskip("fast_simplification")
    viewer = make_viewer(make_wall_scene(3, provenance=Provenance("nano", "abc", 0, {"dense": True})))
    points = get_nodes(server)["/shot/static"].points
    set_controls(viewer, mesh=True)
    viewer.shot_view.mesh.thread.join()
    viewer.tick()
    mesh = trimesh.load(io.BytesIO(get_nodes(server)["/shot/mesh"].glb_data), "glb")
    assert np.allclose(mesh.bounds, [points.min(0), points.max(0)], atol=0.05)
    assert count_visible_points(server)[0] == 0
    set_controls(viewer, layers="moving only")
    assert not get_nodes(server)["/shot/mesh"].visible
    set_controls(viewer, layers="static only")
    assert get_nodes(server)["/shot/mesh"].visible
    set_controls(viewer, mesh=False)
    assert count_visible_points(server)[0] > 0 and not get_nodes(server)["/shot/mesh"].visible


def test_timeline_updates_camera_moving_points_and_shot(server, make_viewer):
    viewer = make_viewer(make_wall_scene(8, frame_shots=np.arange(8) // 5))
    before = get_nodes(server)["/shot/moving"].points.mean(0)
    set_controls(viewer, frame=4)
    assert get_nodes(server)["/shot/moving"].points.mean(0)[0] > before[0] + 0.05
    assert get_nodes(server)["/shot/cameras/current"].position[0] > 0.1
    set_controls(viewer, frame=5)
    assert viewer.shot_view.shot == range(5, 8)
    assert np.allclose(get_nodes(server)["/shot/cameras/current"].position, 0)


def test_playback_follows_clock_and_loops_within_shot(server, make_viewer, monkeypatch):
    clock = iter([0, 0, 0.36, 0.71])
    monkeypatch.setattr("ugg4d.viewer.app.monotonic", lambda: next(clock))
    viewer = make_viewer(make_wall_scene(20, (32, 24), frame_shots=(np.arange(20) + 4) // 6))
    connect_mock_client(server, monkeypatch)
    viewer.tick()
    assert viewer.shot_view.frame == 5
    viewer.tick()
    assert viewer.shot_view.frame == 3


def test_long_clip_has_bounded_reads_and_node_count(server, make_viewer):
    scene, reads = make_wall_scene(1000, (8, 6), translation=3), []
    viewer = make_viewer(
        replace(scene, frames=Stack(1000, lambda i: reads.append(1) or scene.frames[i], scene.frames.get_size))
    )
    assert len(reads) < 100 and len(get_nodes(server)) < 40
    reads.clear()
    set_controls(viewer, frame=999)
    viewer.tick()
    assert len(reads) <= 2 and len(get_nodes(server)) < 40


def test_candidates_are_drawn_in_grid_with_scores(server, make_viewer):
    scene = make_wall_scene()
    viewer = make_viewer(replace(scene, candidates=make_candidates(scene, 3)))
    set_controls(viewer, compare=True)
    assert len({tuple(get_nodes(server)[f"/candidates/{i}"].position) for i in range(3)}) == 3
    assert get_nodes(server)["/candidates/2/label"].text == "2: cameras 0.2"
    assert get_nodes(server)["/candidates/0/chosen"].text == "chosen for cameras"
    assert "/candidates/2/chosen" not in get_nodes(server)
    assert not get_nodes(server)["/shot"].visible
    set_controls(viewer, compare=False)
    assert "/candidates/0" not in get_nodes(server) and get_nodes(server)["/shot"].visible


@pytest.mark.parametrize(("time", "freeze"), [("running", None), ("frozen", 2)])
def test_generate_renders_the_shot_with_time_running_or_frozen(make_viewer, nano, tmp_path, time, freeze):
    scene = make_wall_scene(5, (64, 48), translation=0.2, units="metric", frame_shots=[0, 1, 1, 1, 1])
    viewer = make_viewer(scene, nano.generate)
    set_controls(viewer, play=False, frame=3, time=time)
    generate_along(viewer, viewer.shot_view.to_display.transform_poses(scene.c2w[3]), 4)
    assert viewer.generation_task.status.startswith("Saved")
    views = Scene.load(tmp_path / "out-views-1")
    assert (views.provenance.settings["freeze"], views.units) == (freeze, "metric")
    shift = np.ptp([np.nonzero(mask)[1].mean() for mask in views.motion])
    assert shift < 1 if freeze else shift > 15


def test_trails_end_on_the_moving_object(server, make_viewer):
    viewer = make_viewer(make_wall_scene(5, translation=0.2))
    set_controls(viewer, play=False, frame=4, trails=True)
    viewer.shot_view.trails.thread.join()
    viewer.tick()
    ends = viewer.shot_view.to_display.invert().transform_points(get_nodes(server)["/shot/trails"].points[-20:, 1])
    np.testing.assert_allclose(np.median(to_room_frame(ends), 0), [0.5, -0.3, MOVER_Z], atol=0.13)
    set_controls(viewer, trails=False)
    assert "/shot/trails" not in get_nodes(server)


def test_generated_views_follow_keyframes_and_are_saved_and_listed(server, make_viewer, nano, psnr, tmp_path):
    scene = make_wall_scene(3, units="metric")
    viewer = make_viewer(scene, lambda image, **inputs: nano.generate(image, steps=1, **inputs))
    set_controls(viewer, frame=1, time="frozen")
    target = scene.c2w[1] @ make_poses(np.eye(3), np.array([0.5, 0, 0]))
    generate_along(viewer, viewer.shot_view.to_display.transform_poses(target), 3)
    views = Scene.load(tmp_path / "out-views-1")
    assert np.allclose(views.c2w[[0, -1]], [scene.c2w[1], target], atol=1e-6)
    assert psnr(views.frames[0], scene.frames[1] + 1e-3) > 38 and views.units == "metric"
    assert "Saved" in viewer.controls.status.content and viewer.controls.replay.visible
    set_controls(viewer, result="out-views-1")
    assert viewer.shot_view.scene.provenance.generated and not viewer.controls.path_summary.content
    set_controls(viewer, result="out")
    assert viewer.shot_view.scene is scene and "/shot/keys/0" in get_nodes(server)
    assert "1 keyframe, starting from frame 1" in viewer.controls.path_summary.content


def test_generation_error_is_displayed_escaped(make_viewer):
    def raise_error(image, **inputs):
        raise UserError("no <model>")

    viewer = make_viewer(make_wall_scene(1), raise_error)
    generate_along(viewer, np.eye(4), 2)
    assert "no &lt;model&gt;" in viewer.controls.status.content
    assert not viewer.controls.generate.disabled


def test_unordered_photos_of_mixed_sizes_play_within_shot(server, make_viewer, monkeypatch):
    clock = iter([0, 0, 0, 0.4, 0.4])
    monkeypatch.setattr("ugg4d.viewer.app.monotonic", lambda: next(clock))
    viewer = make_viewer(make_photo_set_scene())
    set_controls(viewer, frame=1)
    assert get_nodes(server)["/shot/cameras/current"].aspect == 0.75
    assert len(get_nodes(server)["/shot/cameras/path"].points) == 0
    assert len(get_nodes(server)["/shot/cameras/path/isolated"].points) == len(MAIN_SHOT)
    with monkeypatch.context() as patch:
        connect_mock_client(server, patch)
        viewer.tick()
    assert viewer.shot_view.frame == 3
    set_controls(viewer, frame=7)
    assert viewer.shot_view.shot == OTHER_SHOT


def test_out_of_range_control_values_are_clamped(make_viewer):
    viewer = make_viewer(make_wall_scene(3, (32, 24)))
    for value, frame, length in [(10**9, 2, 1000), (-1, 0, 2)]:
        set_controls(viewer, frame=value, length=value, point_size=value, min_confidence=value)
        assert (viewer.shot_view.frame, viewer.controls.selected_length) == (frame, length)
        assert viewer.controls.filters.point_size > 0 and not viewer.controls.error.content


def test_viewer_handles_renamed_overwritten_or_corrupt_directory(make_viewer, tmp_path):
    out = make_wall_scene(3, (32, 24)).save(tmp_path / "out")
    viewer = make_viewer(Scene.load(out))
    out.rename(tmp_path / "moved")
    set_controls(viewer, frame=1)
    assert "moved or removed" in viewer.controls.error.content
    (tmp_path / "moved").rename(out)
    viewer.tick()
    assert viewer.shot_view.frame == 1 and not viewer.controls.error.content
    make_wall_scene(5, (32, 24)).save(out, overwrite=True)
    viewer.tick()
    assert len(viewer.shot_view.scene) == 5
    max((out / "frames").iterdir()).unlink()
    set_controls(viewer, frame=4)
    assert viewer.controls.error.content
    set_controls(viewer, frame=2)
    assert viewer.shot_view.frame == 2 and not viewer.controls.error.content
    (out / "scene.json").write_text("{")
    viewer.tick()
    assert "damaged" in viewer.controls.error.content


def test_keyframes_persist_per_shot(server, make_viewer):
    viewer = make_viewer(make_wall_scene(4, (32, 24), frame_shots=[0, 0, 1, 1]))
    viewer.path_editor.add_keyframe(np.eye(4), 1)
    set_controls(viewer, frame=2)
    assert "frame 1, in another shot" in viewer.controls.path_summary.content and viewer.controls.generate.disabled
    set_controls(viewer, frame=0)
    assert "/shot/keys/0" in get_nodes(server) and not viewer.controls.generate.disabled


def test_generation_reports_progress_and_can_be_cancelled(make_viewer, tmp_path):
    reached_midpoint, resume = Event(), Event()

    def generate_slowly(image, progress, **inputs):
        for step in progress.track("rendering", range(4), 4):
            if step == 2:
                reached_midpoint.set()
                resume.wait(60)

    viewer = make_viewer(make_wall_scene(1, (32, 24)), generate_slowly)
    viewer.path_editor.add_keyframe(np.eye(4), 0)
    thread = viewer.start_generating()
    reached_midpoint.wait(60)
    viewer.tick()
    assert "Rendering: 2 of 4" in viewer.controls.status.content
    assert viewer.controls.progress.value == 50 and viewer.controls.cancel.visible
    viewer.generation_task.cancel()
    resume.set()
    thread.join()
    viewer.tick()
    assert "Cancelled" in viewer.controls.status.content and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("yaw", "translation", "expected"),
    [(0, [0, 0, 0], 0), (0, [0, 0, 1], 0), (0, [-2, 0, 0], 0.5), (np.pi, [0, 0, 8], 1), (2, [0, 0, 0], 1)],
)
def test_unobserved_fraction_matches_geometry(yaw, translation, expected):
    scene = make_wall_scene(1, mover=False)
    pose = scene.c2w[0] @ make_poses(to_rotation_matrix([0, yaw, 0]), np.array(translation, float))
    assert estimate_unobserved_fraction(scene, 0, np.stack([scene.c2w[0], pose])) == pytest.approx(expected, abs=0.08)


def test_overview_is_level_contains_cloud_and_marks_untrusted_cameras(server, make_viewer):
    up = -ROOM_TO_WORLD[:3, 1]
    viewer = make_viewer(make_wall_scene(4, (64, 48), up=(up,), trusted=[True, True, True, False]))
    start = server.initial_camera
    assert np.allclose(viewer.shot_view.to_display.rotation @ up, start.up)
    forward = (start.look_at - start.position) / np.linalg.norm(start.look_at - start.position)
    rays = get_nodes(server)["/shot/static"].points - start.position
    normalised_x = np.abs(rays[:, 0] / (rays @ forward)) / np.tan(start.fov / 2) / 1.2
    assert 0.6 < normalised_x.max() < 1
    assert len(get_nodes(server)["/shot/cameras/untrusted"].points) == 1
    assert get_nodes(server)["/shot/cameras/3"].color != get_nodes(server)["/shot/cameras/0"].color


@pytest.mark.parametrize("aspect", [0.5, 1.2, 3])
def test_overview_fills_and_centres_canvas_of_any_aspect_ratio(aspect):
    cloud = np.random.default_rng(0).uniform([-1, -0.4, 1], [0.5, 0.3, 2], (1000, 3))
    view = fit_overview(cloud, np.zeros((1, 3)), np.array([0, 0, 1.0]), aspect)
    forward = (view.target - view.position) / np.linalg.norm(view.target - view.position)
    rays = np.vstack([cloud, np.zeros(3)]) - view.position
    coordinates = np.stack([rays[:, 0] / aspect, rays @ np.cross(forward, [1, 0, 0])], 1)
    coordinates /= (rays @ forward)[:, None] * np.tan(view.fov / 2)
    assert 0.85 < abs(coordinates).max() < 1
    assert coordinates.min(0) + coordinates.max(0) == pytest.approx([0, 0], abs=0.15)  # outliers are not centred


def test_resized_canvas_is_fitted_again_unless_its_camera_was_moved():
    camera = SimpleNamespace(image_width=2, image_height=1, aspect=2)
    clients = {0: SimpleNamespace(camera=camera, atomic=nullcontext)}
    framing = Framing(SimpleNamespace(initial_camera=SimpleNamespace(), get_clients=lambda: clients))
    framing.set_view(lambda aspect: View(np.full(3, aspect), np.zeros(3), np.ones(3), 1))
    assert camera.position[0] == 2
    camera.aspect = 3
    framing.update_clients()
    assert camera.position[0] == 3
    camera.aspect, camera.position = 4, np.full(3, 9)
    framing.update_clients()
    assert camera.position[0] == 9


def test_cancelling_while_saving_leaves_no_result(make_viewer, tmp_path, monkeypatch):
    save = Scene.save
    monkeypatch.setattr(Scene, "save", lambda *arguments: viewer.generation_task.cancel() or save(*arguments))
    viewer = make_viewer(make_wall_scene(1, (32, 24)), lambda *_, **__: make_wall_scene(2, (32, 24)))
    generate_along(viewer, np.eye(4), 2)
    assert "Cancelled" in viewer.controls.status.content and not list(tmp_path.iterdir())
    assert not viewer.controls.replay.visible


def test_watch_again_plays_video_of_selected_result(make_viewer, monkeypatch):
    views, played = make_wall_scene(2, (32, 24), provenance=Provenance("nano", "abc", 0, generated=True)), []
    monkeypatch.setattr(Video, "play", lambda video, _: played.append(video.title))
    viewer = make_viewer(make_wall_scene(1, (32, 24)), lambda *_, **__: views)
    for _ in range(2):
        generate_along(viewer, np.eye(4), 2)
    for name in ("out-views-1", "out"):
        set_controls(viewer, result=name)
        viewer._play_video()
    assert played == ["out-views-1", "out-views-2"] * 2


def test_measured_shot_is_opened_and_other_shots_are_not_shown_in_metres(make_viewer, tmp_path):
    def measure_distance():
        for x in (-0.1, 0.1):
            viewer.ruler.add_endpoint(np.zeros(3), np.array([x, 0, 1]) / np.hypot(x, 1))
        return viewer.ruler.label

    inputs = {}
    scene = make_wall_scene(4, (64, 48), frame_shots=[0, 0, 0, 1], mover=False)
    viewer = make_viewer(scene, lambda _, **keywords: inputs.update(keywords) or scene)
    set_controls(viewer, frame=3, metres=2.0)
    measure_distance()
    viewer.start_rescaling().join()
    viewer.tick()
    assert viewer.shot_view.frame == 3 and measure_distance() == "Distance: 2 m"
    set_controls(viewer, frame=0)
    assert measure_distance().endswith("in relative units")
    generate_along(viewer, np.eye(4), 2)
    assert not inputs["cameras"]["metric"] and not read_cameras(tmp_path / "out-metric-1").metric
    assert "nothing measured" in viewer.shot_view.scene.export("tum", tmp_path / "a.txt").warnings[-1]


def test_next_frame_waits_for_client_ack(server, make_viewer, monkeypatch):
    viewer, drawn = make_viewer(make_wall_scene(3, (32, 24))), Event()
    client = SimpleNamespace(client_id=0, local_storage=SimpleNamespace(get_item=lambda _: drawn.wait(60)))
    monkeypatch.setattr(server, "get_clients", lambda: {0: client})
    monkeypatch.setattr(Framing, "update_clients", lambda _: None)
    set_controls(viewer, play=False, frame=1)
    set_controls(viewer, frame=2)
    assert viewer.shot_view.frame == 1
    drawn.set()
    while not viewer._flow_control.ready:
        sleep(0.01)
    viewer.tick()
    assert viewer.shot_view.frame == 2


def test_measured_distance_rescales_result_to_metres(make_viewer, tmp_path):
    scene = make_wall_scene(6, frame_shots=[0, 0, 0, 0, 0, 1], mover=False)
    viewer = make_viewer(scene)
    set_controls(viewer, measure=True, point_size=2)
    # The board occludes wall points from other frames, which picking must ignore.
    endpoints = np.array([[0.6, 0.3, BOARD_Z], [-1, -0.5, WALL_Z]])
    for endpoint in viewer.shot_view.to_display.transform_points(transform_points(ROOM_TO_WORLD, endpoints)):
        viewer.ruler.add_endpoint(np.zeros(3), endpoint / np.linalg.norm(endpoint))
    viewer.ruler.add_endpoint(np.zeros(3), np.array([0, 0, -1.0]))
    assert viewer.ruler.length == pytest.approx(np.linalg.norm(endpoints[1] - endpoints[0]), rel=0.02)
    set_controls(viewer, metres=-1.0)
    assert viewer.controls.save_metric.disabled
    set_controls(viewer, metres=3 * viewer.ruler.length)
    viewer.start_rescaling().join()
    viewer.tick()
    metric = Scene.load(tmp_path / "out-metric-1")
    assert metric.units == viewer.shot_view.scene.units == "metric"
    assert np.allclose(metric.depth[2], 3 * scene.depth[2])
    assert np.allclose(metric.c2w[4] - metric.c2w[0], (scene.c2w[4] - scene.c2w[0]) * [1, 1, 1, 3])
    assert [(finding.code, finding.frames) for finding in metric.findings] == [("scale-borrowed", (5,))]
