"""The `generate` job: complete an observation that lacks frames into a scene."""

from dataclasses import asdict

import numpy as np

from ugg4d.generation.camera_path import check_parallax, plan_cameras
from ugg4d.generation.frames import collect_frames
from ugg4d.generation.input_geometry import Reconstruct, estimate_input_geometry
from ugg4d.generation.inputs import resize_observation
from ugg4d.generation.reproject import Reprojection, select_keyframes
from ugg4d.generation.rollout import Rollout
from ugg4d.generation.scale import select_scale
from ugg4d.model.model import Model
from ugg4d.observation import Observation
from ugg4d.options import GenerateOptions
from ugg4d.progress import Progress
from ugg4d.registration.metric_scale import register_scene
from ugg4d.runtime.errors import UserError
from ugg4d.scene import Scene
from ugg4d.scene_data import Provenance

DEFAULT_FPS = 25.0


def generate(
    model: Model,
    reconstruct: Reconstruct,
    observation: Observation,
    options: GenerateOptions,
    progress: Progress,
    move: str | None = None,
) -> Scene:
    """Generate the missing frames. `move` names a camera path that starts at the observation's first frame."""
    observation = resize_observation(observation, options.size) if options.size else observation
    _validate_inputs(model, observation, options)
    inference, all_frames = model.config.inference, np.arange(observation.length)
    requested = inference.reproject if options.reproject is None else options.reproject
    reproject = requested and bool(observation.frames)
    observation = observation.replace(image_size=observation.image_size or model.config.codec.size)

    geometry = estimate_input_geometry(model, reconstruct, observation, options, move)
    scale = select_scale(observation, geometry, options.scene_depth)
    geometry = geometry.scale_to_depth(scale.scene_depth)
    planned = plan_cameras(observation, geometry, options, move)
    keyframes = select_keyframes(planned, scale) if reproject else all_frames
    sampled_frames = keyframes if inference.key_frames_only else all_frames
    rollout = Rollout(model, _select_model_inputs(planned, reproject), sampled_frames, scale, options, progress)
    render = rollout.render_frame
    if reproject:
        render = Reprojection(planned, geometry, rollout, keyframes, not inference.reproject).render_frame
    size = observation.get_frame_size(0)
    frames, maps, fixed_depth = collect_frames(observation.length, size, render, progress, observation.depth)

    findings = [*observation.findings, *rollout.findings, *geometry.findings, *scale.findings]
    findings += check_parallax(planned, maps.depth[0])
    provenance = Provenance(
        model.config.name,
        model.fingerprint,
        options.seed,
        asdict(options) | rollout.settings | {"path": move, "reproject": reproject},
        observation.source,
        generated=True,
        seconds=dict(progress.seconds),
    )
    timestamps = observation.timestamps
    if options.fps or timestamps is None:
        timestamps = all_frames / (options.fps or DEFAULT_FPS)
    scene = Scene(
        frames,
        rollout.c2w,
        rollout.intrinsics,
        maps,
        timestamps,
        provenance,
        scale.units,
        candidates=tuple(rollout.candidates),
        findings=tuple(findings),
        fixed_depth=fixed_depth,
    )
    return register_scene(scene, observation, None)


def _validate_inputs(model: Model, observation: Observation, options: GenerateOptions) -> None:
    if options.freeze is not None or options.remove_moving:
        raise UserError("--freeze and --remove-moving need a video or a result, not an image")
    if options.reproject and not observation.frames:
        raise UserError("--reproject needs an image as its source, but none was given")
    if options.reproject is None and model.config.inference.reproject and not observation.frames:
        raise UserError(
            f"{model.config.name} makes new views by reprojecting an image, but none was given: "
            "pass an image, or use --model release"
        )
    sizes = list(dict.fromkeys(f"{w}x{h}" for w, h in observation.frames.stack.image_sizes))
    if len(sizes) > 1:
        raise UserError(f"a generated clip has one size, but its images are {sizes[0]} and {sizes[1]}: give --size")
    if observation.prompt and not model.config.transformer.text_width:
        model.encode_prompt(observation.prompt)  # raises UserError before any work is done


def _select_model_inputs(observation: Observation, reproject: bool) -> Observation:
    """Drop depth that is used only for reprojection, so that the model gets a task that it was trained on."""
    drop_depth = reproject and observation.has_pose.all() and set(observation.depth) <= set(observation.frames)
    return observation.replace(depth=None) if drop_depth else observation
