"""Rasterisation, disocclusion filling and blending, on exact depth and without a model."""

import cv2
import numpy as np
import pytest

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.poses import make_poses, to_rotation_matrix
from ugg4d.geometry.projection import make_intrinsics, make_pixel_centres
from ugg4d.imaging.filters import dilate_foreground
from ugg4d.render import compositing, renderer
from ugg4d.render.layer import Layer
from ugg4d.render.plates import Plates
from ugg4d.render.raster import Framebuffer
from ugg4d.render.renderer import SYNTHESISED_CONFIDENCE, Renderer
from ugg4d.render.skyline import attach_skyline
from ugg4d.render.surface import Surface, regularise_disparity
from ugg4d.render.texture_synthesis import inpaint_by_patches

SIZE = (192, 128)
INTRINSICS = make_intrinsics(160, SIZE)
SOURCE_CAMERA = Camera(np.eye(4), INTRINSICS, SIZE)
CARD = np.s_[40:90, 70:120]


def make_camera(shift, rotation=(0, 0, 0)):
    return Camera(make_poses(to_rotation_matrix(rotation), np.array(shift, float)), INTRINSICS, SIZE)


def make_card_scene():
    """Return the image and disparity of a red card at depth 2 in front of a textured green wall at depth 8."""
    image = np.zeros((*SIZE[::-1], 3), np.uint8)
    image[..., 1] = cv2.resize(np.random.default_rng(0).integers(60, 250, (64, 96), np.uint8), SIZE)
    disparity = np.full(SIZE[::-1], 1 / 8, np.float32)
    image[CARD], disparity[CARD] = (255, 0, 0), 1 / 2
    return image, disparity


def make_surface(image, disparity, camera):
    return Surface.from_view(PosedImage(camera, image, disparity))


class FixedSources:
    """The same weighted surfaces for every frame, and a blue prediction."""

    def __init__(self, surfaces, cameras):
        self.surfaces, self.cameras = surfaces, cameras

    def get_surfaces(self, frame):
        return self.surfaces, None

    def get_plate_layers(self, frame, camera):
        return [Layer.from_surface(surface, camera, weight) for surface, weight in self.surfaces]

    def get_prediction(self, frame):
        blue = np.full((32, 48, 3), (0, 0, 255), np.uint8)
        return PosedImage(self.cameras[frame], blue, np.ones((32, 48), np.float32))


def render_views(surfaces, *cameras, weights=(1.0,)):
    """Render `cameras`, with a plate at the last."""
    sources = FixedSources(list(zip(surfaces, weights, strict=True)), cameras)
    plates = Plates(sources, cameras, [len(cameras) - 1], 8.0)
    return [Renderer(sources, cameras, plates).render_frame(frame, SIZE) for frame in range(len(cameras))]


def test_slanted_plane_rasterises_without_cracks_and_matches_rigid_flow():
    disparity = (0.3 + make_pixel_centres(SIZE) @ [0.001, 0.0015]).astype(np.float32)
    camera = make_camera([0.1, 0.05, 0.9], [0.02, -0.03, 0.2])
    framebuffer = Framebuffer(camera).draw(make_surface(make_card_scene()[0], disparity, SOURCE_CAMERA).mesh)
    assert (framebuffer.disparity > 0).all()
    source_pixels = make_pixel_centres(SIZE) + camera.compute_rigid_flow(SOURCE_CAMERA, 1 / framebuffer.disparity)
    np.testing.assert_allclose(framebuffer.texels + 0.5, source_pixels, atol=0.02)


def test_foreground_occludes_background_and_mesh_is_cut_at_depth_edge():
    image, disparity = make_card_scene()
    row = Framebuffer(make_camera([0.2, 0, 0])).draw(make_surface(image, disparity, SOURCE_CAMERA).mesh).disparity[60]
    # The card shifts left by 16 pixels and the wall by 4.
    np.testing.assert_allclose(row, np.repeat([1 / 8, 1 / 2, 0, 1 / 8, 0], [54, 50, 12, 72, 4]), atol=1e-6)


def test_disocclusion_gets_temporally_stable_background_texture():
    image, disparity = make_card_scene()
    surface = make_surface(image, dilate_foreground(disparity), SOURCE_CAMERA)
    earlier, view = render_views([surface], make_camera([0.15, 0, 0]), make_camera([0.2, 0, 0]))
    colour, depth, confidence = view.image, view.depth, view.confidence
    gap = np.s_[45:85, 107:116]
    assert (confidence[gap] == SYNTHESISED_CONFIDENCE).all()
    np.testing.assert_allclose(depth[gap], 8, rtol=0.02)
    assert colour[gap][..., [0, 2]].max() < 10
    assert colour[gap][..., 1].std() > 0.7 * image[:30, :, 1].std()
    assert np.abs(earlier.image[45:85, 112:117].astype(int) - colour[45:85, 111:116]).max() <= 2


def test_prediction_fills_regions_far_from_observed_pixels():
    image, disparity = make_card_scene()
    camera = make_camera([0, 0, 0], [0, 0.6, 0])
    colour = render_views([make_surface(image, disparity, SOURCE_CAMERA)], camera)[0].image
    assert np.abs(colour[:, -20:].astype(int) - (0, 0, 255)).max() <= 2
    assert colour[20:-20, :60, 2].max() == 0


def test_blurred_and_shifted_depth_edge_snaps_to_image_edge():
    image, disparity = (cv2.resize(array, None, fx=2, fy=2, interpolation=0) for array in make_card_scene())
    blurred = cv2.GaussianBlur(np.roll(disparity, -2, axis=1), (0, 0), 2)
    near = (
        Surface.from_monocular_view(PosedImage(SOURCE_CAMERA.resize_like(blurred), image, blurred), 0.3).view.disparity[
            90:170
        ]
        > 0.45
    )
    card = image[90:170, :, 0] == 255
    assert near[card].all()
    assert near.sum() < 1.1 * card.sum()


def test_regularisation_removes_noise_and_preserves_slopes_and_edges():
    slope = np.linspace(0.1, 0.3, 256, dtype=np.float32)[:, None].repeat(384, 1)
    expected = np.where(np.arange(384) > 250, 0.8, slope)
    noisy = expected + 0.01 * np.sin(np.arange(384, dtype=np.float32) / 2)
    noisy[100:103, 100:103] += 0.15
    error = np.abs(regularise_disparity(noisy, shift_per_disparity=0.2) - expected)
    assert error[:, :245].max() < 0.02 and error[:, 252:].max() < 0.02
    assert error[:, 20:230].std(1).mean() < 0.001


def test_disocclusion_is_background_for_occluder_at_image_border():
    image, disparity = make_card_scene()
    image[:90, 70:120], disparity[:90, 70:120] = (255, 0, 0), 1 / 2
    camera = make_camera([0.5, -0.15, 0])
    [view] = render_views([make_surface(image, dilate_foreground(disparity), SOURCE_CAMERA)], camera)
    colour, depth = view.image, view.depth
    assert colour[20:90, 86:108, 0].max() < 10
    np.testing.assert_allclose(depth[20:90, 86:108], 8, rtol=0.05)


@pytest.mark.parametrize(("shift", "opacity"), [(2.0, 1.0), (0.0, (0.25 - 0.075) / (1 - 2 * 0.075))])
def test_object_in_one_frame_occludes_other_frame_unless_it_moved(shift, opacity):
    image, disparity = make_card_scene()
    wall = make_surface(image * np.uint8([0, 1, 0]), np.full_like(disparity, 1 / 8), make_camera([shift, 0, 0]))
    surfaces = [make_surface(image, disparity, SOURCE_CAMERA), wall]
    colour = render_views(surfaces, SOURCE_CAMERA, weights=(0.25, 0.75))[0].image
    np.testing.assert_allclose(colour[45:85, 75:115, 0], 255 * opacity, atol=2)


@pytest.mark.parametrize("gain", [1.0, 0.7])
def test_blend_matches_intermediate_view_and_exposure(room, psnr, gain):
    cameras = [Camera(c2w, intrinsics, SIZE) for c2w, intrinsics in zip(room.c2w, room.intrinsics, strict=True)]
    images = {0: room.rgb[0], 4: (room.rgb[4] * gain).round().astype(np.uint8)}
    surfaces = [make_surface(image, 1 / room.depth[frame], cameras[frame]) for frame, image in images.items()]
    [view] = render_views(surfaces, cameras[2], weights=(0.5, 0.5))
    colour, depth = view.image, view.depth
    assert psnr(colour, room.rgb[2] * (1 + gain) / 2) > 27
    assert np.median(np.abs(depth / room.depth[2] - 1)) < 0.002


@pytest.mark.parametrize("sources", [[0], [0, 2]])
def test_colour_keeps_its_detail_when_geometry_has_lower_resolution(room, psnr, monkeypatch, sources):
    cameras = [Camera(c2w, intrinsics, SIZE) for c2w, intrinsics in zip(room.c2w, room.intrinsics, strict=True)]
    surfaces = [make_surface(room.rgb[frame], 1 / room.depth[frame], cameras[frame]) for frame in sources]

    def render():
        return render_views(surfaces, cameras[1], weights=[1] * len(sources))[0].image[:, 30:-30]

    direct = render()
    monkeypatch.setattr(compositing, "_BAND_ROWS", 1000)
    assert np.abs(render().astype(int) - direct).max() <= 1
    monkeypatch.setattr(renderer, "get_map_size", lambda _: (96, 64))
    upsampled = cv2.resize(cv2.resize(direct, None, fx=0.5, fy=0.5), None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    assert psnr(render(), direct) > psnr(upsampled, direct) + 3


def test_thin_structure_against_sky_gets_depth_of_its_base():
    rng = np.random.default_rng(0)
    image, disparity = np.full((240, 320, 3), (150, 190, 250), np.uint8), np.full((240, 320), 0.002, np.float32)
    image[120:], disparity[120:] = rng.integers(0, 120, (120, 320, 3)), 0.1
    image[100:120, 150:154], disparity[100:120, 150:154] = 30, rng.uniform(0.002, 0.1, (20, 4))
    attached = attach_skyline(disparity, image)
    np.testing.assert_allclose(attached[99:122, 149:155], 0.1, rtol=1e-3)
    np.testing.assert_allclose(attached[:80], 0.002)


def test_patches_continue_stripes_and_come_only_from_the_source():
    expected = np.zeros((64, 96, 3), np.uint8)
    expected[..., 1] = 80 + 100 * (np.arange(64)[:, None] // 4 % 2)
    hole, source = np.zeros((2, 64, 96), bool)
    hole[20:44, 40:50], source[:, :36] = True, True
    image = np.where(hole[..., None], 0, expected).astype(np.uint8)
    image[:, 70:, 0] = 255
    inpainted = inpaint_by_patches(image, np.ones((64, 96), np.float32), hole, ~hole, source)
    assert np.abs(inpainted[hole].astype(int) - expected[hole]).mean() < 2
    np.testing.assert_array_equal(inpainted[~hole], image[~hole])
