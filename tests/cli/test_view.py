import io
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.wall_scene import make_candidates, make_wall_scene
from ugg4d import Scene
from ugg4d.cli.main import main
from ugg4d.findings import Finding

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
BROWSER_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-first-run", "--disable-quic", "--enable-unsafe-swiftshader"),
]
CANVAS = {"x": 0, "y": 0, "width": 380, "height": 480}
WALL_HEIGHTS = {"candidates": range(30, 160), "overview": range(170, 380), "followed": range(440, 481)}
"""In pixels, in each view."""
HIDE_NOTIFICATIONS_JS = "document.styleSheets[0].insertRule('.mantine-Notification-root {display: none !important}')"
MARKUP = "<b>a & b</b>"
DELAY_REPLIES_JS = """
const held = (window.held = []), post = Worker.prototype.postMessage;
Worker.prototype.postMessage = function (...message) { held.push(() => post.apply(this, message)) };
window.release = () => { Worker.prototype.postMessage = post; held.forEach(send => send()) };
0
"""
"""To the server, the client then appears to be still drawing."""


def segment_canvas(page):
    """Return masks of the red pixels, which are the moving object, and the green ones, which are the wall."""
    red, green, blue = np.array(Image.open(io.BytesIO(page.screenshot(clip=CANVAS))).convert("RGB"), int).T
    return (red > 230) & (green < 30) & (blue < 30), (green > red + 60) & (green > blue)


def wait_for_canvas(page, predicate):
    for _ in range(60):
        if predicate(*(masks := segment_canvas(page))):
            return masks
        page.wait_for_timeout(300)
    pytest.fail("timed out waiting for the canvas to satisfy the predicate")


def wait_for_view(page, name):
    return wait_for_canvas(page, lambda _, g: g.any() and np.ptp(g.nonzero()[1]) in WALL_HEIGHTS[name])[1]


def reload_page(page):
    page.reload()
    find_text(page, "Follow camera").wait_for()
    page.evaluate(HIDE_NOTIFICATIONS_JS)


def find_text(page, pattern):
    return page.get_by_text(pattern, exact=isinstance(pattern, str))


def click_button(page, button):
    page.get_by_role("button", name=button).click()


def find_frame_input(page):
    return page.get_by_label("Go to frame")


def find_timeline(page):
    return page.get_by_role("slider").first


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def check_flow_control(page):
    expect(find_timeline(page)).not_to_have_attribute("aria-valuenow", "0")
    page.evaluate(DELAY_REPLIES_JS)
    page.wait_for_function("held.length > 0")
    values = []
    for _ in range(8):
        values.append(find_timeline(page).get_attribute("aria-valuenow"))
        page.wait_for_timeout(100)
    page.evaluate("release()")
    # One frame may have been in flight.
    assert sum(before != after for before, after in pairwise(values)) <= 1
    expect(find_timeline(page)).not_to_have_attribute("aria-valuenow", values[-1])
    # Playback writes to no visible number box.
    expect(page.locator(".mantine-NumberInput-input:visible").first).to_have_id(
        find_frame_input(page).get_attribute("id")
    )
    assert find_frame_input(page).input_value() == "0"


def check_verdict_and_timeline(page):
    find_text(page, "Verdict: doubtful, 1 finding, 1 untrusted camera in red").click()
    expect(find_text(page, f"poor-fit: {MARKUP}")).to_be_visible()
    expect(find_text(page, re.compile("Drag to orbit"))).to_be_visible()
    # Drag to the last frame, which playback never reaches: dragging to the current frame would send no update.
    track = page.locator(".mantine-Slider-track").first
    track.drag_to(track, target_position={"x": track.bounding_box()["width"] - 1, "y": 1})
    expect(find_frame_input(page)).to_have_value("3")
    expect(page.get_by_label("Play")).not_to_be_checked()
    find_frame_input(page).fill("2")
    expect(find_text(page, "<i>2.png, untrusted camera")).to_be_visible()
    find_frame_input(page).fill("-1")
    expect(find_text(page, "<i>0.png, trusted camera")).to_be_visible()


def check_views(page):
    page.evaluate(HIDE_NOTIFICATIONS_JS)
    wait_for_view(page, "overview")
    for checkbox, view in [("Follow camera", "followed"), ("Side by side", "candidates")]:
        open_tab(page, "Candidates")
        find_text(page, checkbox).click()
        wait_for_view(page, view)
        reload_page(page)
        wait_for_view(page, view)
        open_tab(page, "Candidates")
        find_text(page, checkbox).click()
        wait_for_view(page, "overview")
    expect(find_text(page, re.compile("lower is better"))).to_be_visible()


def check_filters(page):
    open_tab(page, "Points")
    find_text(page, "Cameras").click()
    wait_for_canvas(page, lambda red, green: red.sum() > 20 and green.sum() > 100)
    page.locator("input[value='static and moving']").first.click()
    page.get_by_role("option", name="static only").click()
    wait_for_canvas(page, lambda red, green: not red.any() and green.sum() > 100)


def check_generating(page):
    open_tab(page, "New views")
    click_button(page, "Add keyframe")
    expect(find_text(page, "1 keyframe, starting from frame 0.")).to_be_visible()
    expect(find_text(page, re.compile("far beyond what the frames show"))).to_be_visible()
    find_frame_input(page).fill("3")
    expect(find_text(page, re.compile("frame 0, in another shot"))).to_be_visible()
    find_frame_input(page).fill("0")
    page.get_by_label("Length").fill("1000")  # so that it is still running when it is cancelled
    click_button(page, "Generate")
    expect(page.get_by_role("progressbar")).to_be_attached()
    click_button(page, "Cancel")
    expect(find_text(page, "Cancelled. Nothing was saved.")).to_be_visible()
    page.get_by_label("Length").fill("2")
    click_button(page, "Generate")
    page.wait_for_function("document.querySelector('video')?.getBoundingClientRect().width > 500")
    page.wait_for_function("document.querySelector('video').played.length > 0")
    page.keyboard.press("Escape")
    expect(page.locator("video")).not_to_be_attached()
    expect(find_text(page, "1 keyframe, starting from frame 0.")).to_be_visible()


def check_directory_rename(page, result):
    moved = result.rename(result.with_name("away"))
    expect(find_text(page, re.compile("was moved or removed"))).to_be_visible()
    moved.rename(result)
    expect(find_text(page, re.compile("was moved or removed"))).to_be_hidden()


def check_measuring(page, result):
    open_tab(page, "Scale")
    find_text(page, "Measure").click()
    endpoints = np.argwhere(wait_for_view(page, "overview"))[[10, -10]].tolist()
    for prompt, endpoint in zip(("Click a point of the cloud.", "Click a second point."), endpoints, strict=True):
        expect(find_text(page, prompt)).to_be_visible()
        page.mouse.click(*endpoint)
    length = float(find_text(page, re.compile("Distance: ")).inner_text().split()[1])
    assert 2 < length < 7
    page.get_by_label("True metres").fill("10")
    click_button(page, "Save metric result")
    expect(page.locator("input[value='out-metric-1']").first).to_be_visible()
    ratio = Scene.load(f"{result}-metric-1").depth[0] / Scene.load(result).depth[0]
    assert np.allclose(ratio, 10 / length, rtol=1e-3)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
def test_browser_renders_scene_and_controls_work(tmp_path):
    scene = make_wall_scene(4, (64, 48), frame_shots=[0, 0, 0, 1], trusted=[True, True, False, True])
    diagnostics = {"verdict": "doubtful", "findings": (Finding("poor-fit", MARKUP),)}
    names = tuple(f"<i>{frame}.png" for frame in range(4))
    result = replace(scene, candidates=make_candidates(scene, 2), names=names, **diagnostics).save(tmp_path / "out")
    command = [sys.executable, "-m", "ugg4d", "view", result, "--port", "0", "--no-browser", "--steps", "1"]
    expect.set_options(timeout=120_000)
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer,
        sync_playwright() as playwright,
    ):
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", viewer.stdout.readline())[0]
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=BROWSER_FLAGS)
            page = browser.new_page(viewport={"width": 720, "height": 480}, reduced_motion="reduce")
            page.set_default_timeout(120_000)
            errors = []
            page.on("pageerror", lambda error: errors.append(error))
            page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda r: (errors.append(r), r.abort()))
            page.goto(url)

            check_flow_control(page)
            check_verdict_and_timeline(page)
            check_views(page)
            check_filters(page)
            check_generating(page)
            check_directory_rename(page, result)
            check_measuring(page, result)
            make_wall_scene(1, (32, 24), verdict="good").save(f"{result}-metric-1", overwrite=True)
            expect(find_text(page, "Verdict: good")).to_be_visible()
            assert not errors
            browser.close()

            viewer.send_signal(signal.SIGINT)
            assert viewer.wait(60) == 0
        finally:
            viewer.kill()


def test_missing_result_is_rejected_before_server_starts(tmp_path, capsys):
    assert main(["view", str(tmp_path)]) == 1
    assert "not a ugg4d result" in capsys.readouterr().err
