"""Build the exported shot as a new Blender scene, from the files in this script's directory.

Run `blender --python build.py`, or open this in Blender's text editor and press Run Script.
"""

import json
from array import array
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import bpy
from mathutils import Matrix

SENSOR_WIDTH = 36.0


def build_scene(directory: Path) -> None:
    shot = json.loads((directory / "shot.json").read_bytes())
    scene = bpy.data.scenes.new("Shot")
    scene.frame_start, scene.frame_end = shot["start"], shot["start"] + len(shot["source_frames"]) - 1
    scene.unit_settings.system = "METRIC" if shot["metric"] else "NONE"
    configure_rendering(scene, shot)
    scene.camera = add_camera(scene, shot)
    add_background_sequence(scene, directory / "footage" / shot["footage"])
    add_scan(scene, directory, shot)
    add_ground(scene, 20 * shot["depth"])
    if any(key["holdout_depths"] for key in shot["keys"]):
        add_holdout_cards(scene, directory / "holdout" / f"{shot['start']:06d}.png", shot)
    add_track_empties(scene, shot)
    for window in bpy.data.window_managers[0].windows:
        window.scene = scene
        for area in window.screen.areas:
            if area.type == "VIEW_3D":
                area.spaces.active.region_3d.view_perspective = "CAMERA"
    bpy.context.evaluated_depsgraph_get()  # Otherwise a script that runs next reads stale matrices.
    scene.frame_set(scene.frame_start)


def configure_rendering(scene: Any, shot: dict) -> None:
    render = scene.render
    render.resolution_x, render.resolution_y = shot["size"]
    render.resolution_percentage = 100
    render.fps = round(shot["frame_rate"])
    render.fps_base = render.fps / shot["frame_rate"]
    aspect = median(key["intrinsics"][0][0] / key["intrinsics"][1][1] for key in shot["keys"])
    render.pixel_aspect_x, render.pixel_aspect_y = max(1 / aspect, 1), max(aspect, 1)
    render.engine, render.film_transparent = "CYCLES", True
    # Not every build has a denoiser.
    scene.cycles.samples, scene.cycles.use_denoising = 64, False
    scene.view_settings.view_transform = "Standard"  # leaves the background's colours unchanged
    scene.world = bpy.data.worlds.new("Daylight")
    find_node(ensure_node_tree(scene.world), "BACKGROUND").inputs[0].default_value = (1, 1, 1, 1)


def add_camera(scene: Any, shot: dict) -> Any:
    camera_data = bpy.data.cameras.new("Camera")
    camera_data.sensor_fit, camera_data.sensor_width = "HORIZONTAL", SENSOR_WIDTH
    camera_data.clip_start, camera_data.clip_end = shot["depth"] / 100, shot["depth"] * 1000
    camera_data.display_size = shot["depth"] / 10
    camera, (width, height) = add_object(scene, camera_data), shot["size"]
    aspect = scene.render.pixel_aspect_y / scene.render.pixel_aspect_x
    for key in shot["keys"]:
        matrix, ((fx, _, cx), (_, _, cy), _) = Matrix(key["matrix"]), key["intrinsics"]
        camera.location = matrix.to_translation()
        camera.rotation_euler = matrix.to_euler("XYZ", camera.rotation_euler)  # avoids jumps of 360 degrees
        camera_data.lens = SENSOR_WIDTH * fx / width
        camera_data.shift_x, camera_data.shift_y = (width / 2 - cx) / width, aspect * (cy - height / 2) / width
        for owner, names in ((camera, ("location", "rotation_euler")), (camera_data, ("lens", "shift_x", "shift_y"))):
            for name in names:
                owner.keyframe_insert(name, frame=key["frame"])
    keyed_frames = {key["frame"] for key in shot["keys"]}
    for frame in range(scene.frame_start, scene.frame_end + 1):
        if frame not in keyed_frames:
            scene.timeline_markers.new("untrusted", frame=frame)
    return camera


def add_background_sequence(scene: Any, first_image_path: Path) -> None:
    """Use the image sequence as the camera's background, and composite the render over it."""
    image = bpy.data.images.load(str(first_image_path))
    image.source = "SEQUENCE"
    scene.camera.data.show_background_images = True
    background = scene.camera.data.background_images.new()
    background.image, background.alpha = image, 1

    if bpy.app.version >= (5,):
        tree = bpy.data.node_groups.new("Over the footage", "CompositorNodeTree")
        if hasattr(scene, "compositor_effects"):  # Blender 5.3, which deprecates compositing_node_group
            scene.compositor_effects.new(tree.name).node_group = tree
        else:
            scene.compositing_node_group = tree
        tree.interface.new_socket("Image", in_out="OUTPUT", socket_type="NodeSocketColor")
        output = "NodeGroupOutput"
    else:
        scene.use_nodes = True
        tree, output = scene.node_tree, "CompositorNodeComposite"
    node_types = ("CompositorNodeImage", "CompositorNodeRLayers", "CompositorNodeAlphaOver", output)
    image_node, render_layer, alpha_over, output_node = add_nodes(tree, *node_types)
    image_node.image, render_layer.scene = image, scene
    colour_inputs = [socket for socket in alpha_over.inputs if socket.type == "RGBA"]
    for source, socket in zip((image_node, render_layer), colour_inputs, strict=True):
        tree.links.new(source.outputs[0], socket)
    tree.links.new(alpha_over.outputs[0], output_node.inputs[0])
    for user in (background.image_user, image_node):
        configure_image_user(scene, user)


def configure_image_user(scene: Any, user: Any) -> None:
    """Play an image sequence whose files are numbered like the scene's frames."""
    user.frame_start, user.frame_offset = scene.frame_start, scene.frame_start - 1
    user.frame_duration = scene.frame_end - scene.frame_start + 1
    user.use_auto_refresh = True


def add_holdout_cards(scene: Any, first_image_path: Path, shot: dict) -> None:
    """Add a card for each depth slice of the moving objects. It fills the view, and cuts them out of the render."""
    image, (width, height) = bpy.data.images.load(str(first_image_path)), shot["size"]
    image.source, image.colorspace_settings.name = "SEQUENCE", "Non-Color"
    for index in range(3):
        mesh = bpy.data.meshes.new(f"Holdout {index + 1}")
        mesh.from_pydata([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], [], [(0, 1, 2, 3)])
        mesh.uv_layers.new().data.foreach_set("uv", [0, 0, 1, 0, 1, 1, 0, 1])
        mesh.materials.append(create_holdout_material(scene, image, index))
        card = add_object(scene, mesh)
        card.parent, card.display_type, card.hide_select = scene.camera, "WIRE", True
        card.visible_diffuse = card.visible_glossy = card.visible_transmission = card.visible_shadow = False
        for key in (key for key in shot["keys"] if key["holdout_depths"]):
            # Coincident cards would hide each other.
            depth, ((fx, _, cx), (_, fy, cy), _) = key["holdout_depths"][index] * 1.001**index, key["intrinsics"]
            card.location = (depth * (width / 2 - cx) / fx, depth * (cy - height / 2) / fy, -depth)
            card.scale = (depth * width / 2 / fx, depth * height / 2 / fy, 1)
            for name in ("location", "scale"):
                card.keyframe_insert(name, frame=key["frame"])


def create_holdout_material(scene: Any, image: Any, channel: int) -> Any:
    material = bpy.data.materials.new("Holdout")
    names = ("TexImage", "SeparateXYZ", "BsdfTransparent", "Holdout", "MixShader", "OutputMaterial")
    tree = ensure_node_tree(material)
    texture, channels, clear, holdout, mix, surface = add_nodes(tree, *(f"ShaderNode{name}" for name in names))
    texture.image, texture.extension = image, "EXTEND"
    configure_image_user(scene, texture.image_user)
    tree.links.new(texture.outputs[0], channels.inputs[0])
    for output, socket in zip(
        (channels.outputs[channel], clear.outputs[0], holdout.outputs[0]), mix.inputs, strict=True
    ):
        tree.links.new(output, socket)
    tree.links.new(mix.outputs[0], surface.inputs[0])
    return material


def add_track_empties(scene: Any, shot: dict) -> None:
    """Add an empty for each point track, with a keyframe wherever the point is visible."""
    if shot["tracks"]:
        scene.collection.children.link(collection := bpy.data.collections.new("Tracks"))
    for index, keys in enumerate(shot["tracks"]):
        collection.objects.link(empty := bpy.data.objects.new(f"Track {index:03d}", None))
        empty.empty_display_size = shot["depth"] / 100
        for frame, *location in keys:
            empty.location = location
            empty.keyframe_insert("location", frame=frame)


def add_scan(scene: Any, directory: Path, shot: dict) -> None:
    """Add the point cloud or the mesh. It is unlit, since its colours already include the scene's lighting."""

    def read_array(name: str, typecode: str = "f") -> array:
        return array(typecode, (directory / f"{name}.bin").read_bytes())

    def group_triples(values: array) -> list[tuple]:
        return list(zip(values[::3], values[1::3], values[2::3], strict=True))

    mesh, material = bpy.data.meshes.new("Scan"), bpy.data.materials.new("Scan")
    faces = group_triples(read_array("faces", "i")) if shot["mesh"] else []
    mesh.from_pydata(group_triples(read_array("vertices")), [], faces)
    mesh.materials.append(material)
    scan, tree = add_object(scene, mesh), ensure_node_tree(material)
    scan.visible_diffuse = scan.visible_shadow = False  # or it would light and shadow the ground twice
    source = "ShaderNodeTexImage" if shot["mesh"] else "ShaderNodeAttribute"
    colour, emission, surface = add_nodes(tree, source, "ShaderNodeEmission", "ShaderNodeOutputMaterial")
    tree.links.new(colour.outputs["Color"], emission.inputs[0])
    tree.links.new(emission.outputs[0], surface.inputs[0])
    if shot["mesh"]:
        mesh.uv_layers.new().data.foreach_set("uv", read_array("uv"))
        colour.image = bpy.data.images.load(str(directory / "texture.jpg"))
    else:
        colour.attribute_name = "colour"
        mesh.attributes.new("colour", "FLOAT_COLOR", "POINT").data.foreach_set("color", read_array("colours"))
        scan.modifiers.new("Points", "NODES").node_group = create_point_node_group(material, shot["depth"] / 500)


def create_point_node_group(material: Any, radius: float) -> Any:
    tree = bpy.data.node_groups.new("Points", "GeometryNodeTree")
    if hasattr(tree, "interface"):  # Blender 4
        for direction in ("INPUT", "OUTPUT"):
            tree.interface.new_socket("Geometry", in_out=direction, socket_type="NodeSocketGeometry")
    else:
        for sockets in (tree.inputs, tree.outputs):
            sockets.new("NodeSocketGeometry", "Geometry")
    nodes = add_nodes(tree, "NodeGroupInput", "GeometryNodeMeshToPoints", "GeometryNodeSetMaterial", "NodeGroupOutput")
    nodes[1].inputs["Radius"].default_value, nodes[2].inputs["Material"].default_value = radius, material
    for source, target in pairwise(nodes):
        tree.links.new(source.outputs[0], target.inputs[0])
    return tree


def add_ground(scene: Any, half_side: float) -> None:
    mesh = bpy.data.meshes.new("Ground")
    corners = [(x * half_side, y * half_side, 0) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    mesh.from_pydata(corners, [], [(0, 1, 2, 3)])
    ground = add_object(scene, mesh)
    ground.is_shadow_catcher, ground.display_type = True, "WIRE"


def add_object(scene: Any, data: Any) -> Any:
    scene_object = bpy.data.objects.new(data.name, data)
    scene.collection.objects.link(scene_object)
    return scene_object


def ensure_node_tree(owner: Any) -> Any:
    """Return the node tree of a material or world. Since Blender 5, which deprecates `use_nodes`, each has one."""
    if bpy.app.version < (5,):
        owner.use_nodes = True
    return owner.node_tree


def add_nodes(tree: Any, *node_types: str) -> list:
    """Replace the nodes of `tree` by a row of new ones."""
    tree.nodes.clear()
    nodes = [tree.nodes.new(node_type) for node_type in node_types]
    for index, node in enumerate(nodes):
        node.location = (300 * index, 0)
    return nodes


def find_node(tree: Any, node_type: str) -> Any:
    """Find a node by type, since node names are localised."""
    return next(node for node in tree.nodes if node.type == node_type)


if __name__ == "__main__":
    # In the text editor, __file__ is not the file's path.
    text = getattr(bpy.context.space_data, "text", None)
    build_scene(Path(bpy.path.abspath(text.filepath) if text else __file__).resolve().parent)
