"""The stages from an observation whose frames are all known to a scene."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from ugg4d.model.model import Model
from ugg4d.observation import Observation
from ugg4d.options import ReconstructOptions
from ugg4d.progress import Progress
from ugg4d.reconstruction.config import SolverConfig
from ugg4d.reconstruction.disambiguation import retry_without_false_pairs
from ugg4d.reconstruction.mapping import map_shots
from ugg4d.reconstruction.masked_region_depth import restore_masked_region
from ugg4d.reconstruction.model_prior import PriorPredictor
from ugg4d.reconstruction.refinement import refine_shot
from ugg4d.reconstruction.restarts import retry_undistorted, retry_without_dominant_motion
from ugg4d.reconstruction.scene_builder import SceneBuilder
from ugg4d.reconstruction.shot import Context
from ugg4d.reconstruction.view_graph_builder import match_frames
from ugg4d.reconstruction.windows import CandidateSelector
from ugg4d.registration.metric_scale import MeasuredFrames, check_camera_height, register_scene
from ugg4d.runtime.threads import import_in_background, limit_blas_threads
from ugg4d.sampling.sharpening import DepthSharpener
from ugg4d.scene import Scene
from ugg4d.search.selection import select_geometry


@limit_blas_threads()
def reconstruct(
    load_model: Callable[[], Model],
    observation: Observation,
    options: ReconstructOptions,
    progress: Progress,
    select: CandidateSelector = select_geometry,
    config: SolverConfig = SolverConfig(),
) -> Scene:
    """Estimate a camera and a depth map for every frame. `select` picks among each window's samples."""
    check_camera_height(observation, options.camera_height)
    if options.prior:  # reject a wrong name before the frames are matched
        DepthSharpener.from_model(load_model(), options)
    if options.refine and observation.length > 1:
        import_in_background("numba")

    # 1. Overlay masks, optical flow, keyframes and the view graph. The model may still be loading.
    frames = match_frames(observation, config.view_graph, progress, options.refine)
    observation = observation.replace(findings=frames.observation.findings)
    with progress.stage("loading the model"):
        predictor = PriorPredictor(load_model(), options, config.prior, select, progress)
    context, builder = Context(options, config, predictor, progress), SceneBuilder(observation, frames, predictor)

    # 2. The model's prior, then global mapping of each connected component.
    pending, masked_regions, measured = map_shots(frames, context), [], MeasuredFrames.create(observation.length)

    # A restart replaces a shot by newly mapped ones. The two kinds that change the images mark their frames and
    # never apply to them again, and the third only removes edges, so the loop ends.
    while shot := next(pending, None):
        if shot.reconstruction is None:
            builder.add_predicted_shot(shot)
            measured.focal[shot.input_indices] = measured.depth[shot.input_indices] = False
            continue
        # 3. If the mapper followed a moving object, restart with that object masked.
        if restart := retry_without_dominant_motion(shot, context):
            masked_regions.append(restart.masked_region)
        else:
            # 4. Motion masks, guided matching, bundle adjustment, cross-validation and keyframe depth.
            refined = refine_shot(shot, builder.default_scale, context)
            measured.focal[shot.input_indices] &= refined.reconstruction.is_focal_measured
            measured.depth[shot.input_indices] = not refined.reconstruction.problem.rotation_only
            # 5. If the lens distorts, restart on undistorted images.
            if restart := retry_undistorted(refined, context):
                builder.set_distortion(restart.frames)
            # If the shot superimposes two copies of a structure, restart without the pairs that match them.
            elif not (restart := retry_without_false_pairs(refined, context)):
                # 6. Cameras and maps of the frames between keyframes.
                builder.add_refined_shot(refined, config.validation.max_error)
                continue
        builder.add_finding(restart.finding, shot.input_indices)
        pending = chain(restart.shots, pending)

    # 7. Depth for the regions that stage 3 masked.
    for region in filter(None, masked_regions):
        restore_masked_region(region, builder, context)
    scene = builder.build_scene()

    # 8. Multi-view stereo.
    if options.dense:
        from ugg4d.depth.mvs.pipeline import compute_dense_maps  # imports SciPy

        scene = replace(scene, maps=compute_dense_maps(scene, progress))

    # 9. Gravity, the ground plane and metric scale.
    with progress.stage("levelling"):
        scene = register_scene(scene, observation, options.camera_height, predictor.make_up_predictor(scene), measured)
    return replace(scene, provenance=replace(scene.provenance, seconds=dict(progress.seconds)))
