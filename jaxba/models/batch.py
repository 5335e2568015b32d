"""Brings models of different sizes to one shape, for `vmap` or to reuse a program under the caller's own `jit`."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxba.arrays import Array, namespace, where
from jaxba.models.depth.scene import DepthScene
from jaxba.models.gauge.roles import Measures
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.assembly import PER_OBSERVATION
from jaxba.models.scene.origin import Origin
from jaxba.models.scene.priors import Prior
from jaxba.models.scene.scene import Scene
from jaxba.solver.problem import Factor, Problem
from jaxba.solver.programs.capacities import rounded_up
from jaxba.solver.programs.padding import Resize, padded_arrays, resized_factor

# The sizes of a model, by name. One that each prior or factor has for itself goes by its name and that one's number.
Axis = str | tuple[str, int]
Sizes = dict[Axis, int]


def _fields(thing: Any, resize: Resize, axes: dict[str, tuple[Axis, ...]]) -> Any:
    return dataclasses.replace(thing, **{name: resize(getattr(thing, name), *each) for name, each in axes.items()})


def _masked(thing: Any, shape: tuple[int, ...]) -> Any:
    return dataclasses.replace(thing, mask=np.ones(shape, bool)) if thing.mask is None else thing


def _resized_scene(scene: Scene, resize: Resize) -> Scene:
    frames = "frames" if scene.rig else "images"
    rows = ("images", "points") if scene.image_index is None else ("observations",)
    axes: dict[str, Any] = {"camera_index": ("images",), "local_extrinsics": (frames,), "local_points": ("points",)}
    axes |= dict.fromkeys(PER_OBSERVATION, rows) | {"depth_fit": ("images",)}
    if scene.calibration.ndim > 1:
        axes["calibration"] = ("cameras",)
    if scene.image_size is not None and scene.image_size.ndim == 2:
        axes["image_size"] = ("cameras",)

    inertial: dict[str, Any] = dict.fromkeys(("preintegrated", "mask"), ("intervals",))
    inertial |= dict.fromkeys(("velocities", "biases"), (frames,))

    def resized_prior(number: int, prior: Prior) -> Prior:
        names = "data", "indices", "information", "mask", "remainders"
        return _fields(_masked(prior, (len(prior.data),)), resize, dict.fromkeys(names, (("priors", number),)))

    return dataclasses.replace(
        _fields(_masked(scene, scene.pixels.shape[:-1]), resize, axes),
        origin=scene.origin
        and _fields(scene.origin, resize, {"translation_remainders": (frames,), "point_remainders": ("points",)}),
        rig=scene.rig and _fields(scene.rig, resize, dict.fromkeys(("frame_index", "sensor_index"), ("images",))),
        imu=scene.imu and _fields(scene.imu, resize, inertial),
        local_priors=tuple(resized_prior(*each) for each in enumerate(scene.local_priors)),
    )


def _resized_depths(scene: DepthScene, resize: Resize) -> DepthScene:
    per_edge = ["hosts", "targets", "pixels", "weights", "information", "mask"]
    per_edge += [] if scene.patch_index is None else ["patch_index", "host_pixels"]
    axes: dict[str, Any] = {"extrinsics": ("frames",), **dict.fromkeys(per_edge, ("edges",))}
    per_depth = "inverse_depths", "measured_depths", "depth_sigma"
    axes |= dict.fromkeys(per_depth, ("frames",) if scene.patch_index is None else ("patches",))
    if scene.calibration.ndim > 1:
        axes["calibration"] = ("frames",)
    return _fields(_masked(scene, scene.pixels.shape[:-1]), resize, axes)


def _resized_graph(graph: PoseGraph, resize: Resize) -> PoseGraph:
    per_edge = "edges", "measurements", "information", "weights", "mask", "trusted"
    axes: dict[str, Any] = {"poses": ("poses",), "fixed": ("poses",), **dict.fromkeys(per_edge, ("edges",))}
    graph = _fields(_masked(graph, (len(graph.edges),)), resize, axes)
    if graph.prior_index is None:
        return graph
    # Priors have no mask, so those that are added get no information, and a pose that gives a finite error.
    count, dtype, given = len(graph.prior_index), graph.poses.dtype, graph.prior_information
    information = np.ones((count, graph.group.dof), dtype) if given is None else given
    index, poses, information = resize((graph.prior_index, graph.prior_poses, information), "priors")
    poses = where(np.arange(len(index)) < count, poses, graph.group.identity()[None].astype(dtype))
    return dataclasses.replace(graph, prior_index=index, prior_poses=poses, prior_information=information)


def _resized_problem(problem: Problem, resize: Resize) -> Problem:
    def resized(number: int, factor: Factor) -> Factor:
        rows, columns = ("rows", number), [problem.eliminated] * (problem.blocks_read(factor) == 1)
        groups = rows if factor.groups is None else ("groups", number)
        return resized_factor(problem, factor, resize, (rows, *columns), groups)

    variables = {name: resize(variable, name) for name, variable in problem.variables.items()}
    return Problem(variables, tuple(resized(*each) for each in enumerate(problem.factors)))


_RESIZED: dict[type, Callable[..., Any]] = {
    Scene: _resized_scene,
    DepthScene: _resized_depths,
    PoseGraph: _resized_graph,
    Problem: _resized_problem,
}


def _sizes(model: Any) -> Sizes:
    if type(model) not in _RESIZED:
        raise TypeError(f"expected a Scene, a DepthScene, a PoseGraph or a Problem, got {type(model).__name__}")
    found: Sizes = {}

    def record(tree: Any, *axes: Axis) -> Any:
        for x in jax.tree.leaves(tree):
            found.update(zip(axes, x.shape))
        return tree

    _RESIZED[type(model)](model, record)
    return found


def _padded[Model](model: Model, sizes: Sizes) -> Model:
    def resize(tree: Any, *axes: Axis) -> Any:
        return padded_arrays(tree, *(sizes[axis] for axis in axes))

    return _RESIZED[type(model)](model, resize)


def pad[Model: (Scene, DepthScene, PoseGraph, Problem)](model: Model, **counts: int | Sequence[int]) -> Model:
    """The same problem with unobserved values and masked rows added, up to these counts. Others stay as they are.

    | Model | Counts |
    |---|---|
    | `Scene` | `images`, `points`, `observations`, `cameras`, `intervals` of readings, and the rows of its `priors` |
    | `DepthScene` | `frames`, `edges`, `patches` |
    | `PoseGraph` | `poses`, `edges`, `priors` |
    | `Problem` | Each variable by its name, and the `rows` and `groups` of its factors |

    A count for priors or factors is one for all, or a list. Tracks have no `observations`, and a shared camera no
    `cameras`. A rig gets a frame for each image that is added, unless `frames` is given.

    Example:
        scene, _ = jaxba.synthetic.collection(images=7, points=90)
        padded = jaxba.pad(scene, images=8, cameras=8, points=128, observations=512)
        assert padded.pixels.shape == (512, 2) and padded.mask.sum() == len(scene.pixels)
    """
    old = _sizes(model)
    names = {axis if isinstance(axis, str) else axis[0] for axis in old}
    allowed = names | ({"observations", "cameras", "priors"} if isinstance(model, Scene) else set())
    if unknown := counts.keys() - allowed:
        raise TypeError(f"this {type(model).__name__} has no {min(unknown)}; it has {', '.join(sorted(names))}")

    def wanted(axis: Axis) -> Any:
        count: Any = counts.get(axis if isinstance(axis, str) else axis[0])
        return count[axis[1]] if np.ndim(count) else count

    sizes = {axis: wanted(axis) or size for axis, size in old.items()}
    if isinstance(model, Scene) and model.rig and not counts.get("frames"):
        sizes["frames"] += sizes["images"] - old["images"]
    return _padded(model, sizes)


def standard_sizes(sizes: Sizes) -> Sizes:
    """For the sizes of a built-in model. The least of each takes a few milliseconds to solve in any case."""
    least: dict[Any, int] = {"images": 12, "cameras": 12, "points": 512, "frames": 8, "edges": 24, "priors": 16}
    least["intervals"] = least["images"]
    if "observations" in sizes:
        least["observations"] = 8192
        least["points"] = rounded_up(sizes["observations"], 8192) // 2
    if "patches" in sizes:  # a patch graph grows within a clip, to 18,000 edges in DPVO
        least |= {"frames": 16, "edges": 6144 if sizes["edges"] <= 6144 else 24_576}
        least["patches"] = rounded_up(sizes["edges"], least["edges"]) // 4
    if "poses" in sizes:
        least["edges"] = 256
        least["poses"] = rounded_up(sizes["edges"], 256)
    floors = {axis: least[axis if isinstance(axis, str) else axis[0]] for axis in sizes}
    return {
        axis: size if axis == "cameras" and size == 1 else rounded_up(max(size, 2), floors[axis])
        for axis, size in sizes.items()
    }


def pad_to_standard[Model: (Scene, DepthScene, PoseGraph, Problem)](model: Model) -> Model:
    """`pad`, to sizes that many models share, so that a function under your own `jit` is compiled only a few times.

    Outside `jit`, `solve` needs no padding from you. `unpad` takes it off again.

    Example:
        scenes = [jaxba.synthetic.collection(images, 30 * images)[0] for images in (5, 9)]
        assert len({jaxba.pad_to_standard(scene).pixels.shape for scene in scenes}) == 1
    """
    sizes = _sizes(model)
    if not isinstance(model, Problem):
        return _padded(model, standard_sizes(sizes))
    standard = {axis: rounded_up(size, 16) for axis, size in sizes.items()}
    for factor in model.factors:  # a variable of several blocks must keep whole ones
        if (blocks := model.blocks_read(factor)) > 1 and factor.row_shape[1]:
            standard[str(model.eliminated)] = factor.row_shape[1] * rounded_up(blocks, 16)
    return _padded(model, standard)


def _with_origins(scenes: list[Scene]) -> list[Scene]:
    """If one scene or one of its priors lies far away, all get the arrays that go with that."""

    def with_remainders(prior: Prior) -> Prior:
        lacks = prior.measures is Measures.POSITION and prior.remainders is None
        return dataclasses.replace(prior, remainders=np.zeros(prior.data.shape)) if lacks else prior

    if any(scene.origin for scene in scenes):
        zeros = (Origin.at(np.zeros(3), s.local_extrinsics, s.local_points) for s in scenes)
        scenes = [dataclasses.replace(scene, origin=scene.origin or zero) for scene, zero in zip(scenes, zeros)]
    if any(prior.remainders is not None for scene in scenes for prior in scene.local_priors):
        scenes = [dataclasses.replace(s, local_priors=tuple(map(with_remainders, s.local_priors))) for s in scenes]
    return scenes


def stack[Model: (Scene, DepthScene, PoseGraph, Problem)](models: Sequence[Model]) -> Model:
    """Pads models to their largest sizes and stacks them along a new first axis, for `jax.vmap(jaxba.solve)`.

    Their graphs may differ. Their camera model or residuals, which optional arrays and kinds of prior they have, and
    the sensors of their rigs may not. Names and ids come back with `unstack`.
    """
    each = [_sizes(model) for model in models]
    if len(set(map(type, models))) != 1:
        raise ValueError("stack needs at least one model, and all of one type")
    sizes = {axis: max(own.get(axis, 0) for own in each) for axis in set().union(*each)}
    padded: list[Any] = [_padded(model, sizes) for model in models]
    padded = [dataclasses.replace(x, ticket=None) if hasattr(x, "ticket") else x for x in padded]
    padded = _with_origins(padded) if isinstance(padded[0], Scene) else padded
    for field in dataclasses.fields(padded[0]):
        flat = (jax.tree.flatten(getattr(model, field.name)) for model in padded)
        kinds = [(tree, [getattr(x, "shape", isinstance(x, float) or x) for x in leaves]) for leaves, tree in flat]
        if any(kind != kinds[0] for kind in kinds):
            raise ValueError(f"cannot stack models that differ in the kind of their {field.name}")
    return jax.tree.map(lambda *arrays: namespace(arrays).stack(arrays), *padded)


def unpad[Model: (Scene, DepthScene, PoseGraph, Problem)](padded: Model, original: Model) -> Model:
    """Undoes `pad` and `pad_to_standard`: the original model with the poses, cameras and points of the padded one."""

    def cut(x: Array, like: Array) -> Array:
        return x[tuple(map(slice, np.shape(like)))] if np.ndim(like) else x

    def moved(new: Prior, old: Prior) -> Prior:
        data, remainders = jax.tree.map(lambda x: cut(x, old.data), (new.data, new.remainders))
        return dataclasses.replace(old, data=data, remainders=remainders)

    if isinstance(original, Problem):
        return original.with_values(jax.tree.map(cut, padded.values, original.values))
    solved = {Scene: ("local_extrinsics", "calibration", "local_points"), PoseGraph: ("poses",)}
    names = solved.get(type(original), ("extrinsics", "calibration", "inverse_depths"))
    changes = {name: cut(getattr(padded, name), getattr(original, name)) for name in names}
    if isinstance(original, Scene) and original.local_priors:  # the solve may have moved it into their frame
        like = Origin.at(np.zeros(3), original.local_extrinsics, original.local_points)
        changes["origin"] = padded.origin and jax.tree.map(cut, padded.origin, like)
        changes["local_priors"] = tuple(map(moved, padded.local_priors, original.local_priors))
    if isinstance(original, Scene) and original.depth_fit is not None:
        changes["depth_fit"] = cut(padded.depth_fit, original.depth_fit)
    if isinstance(original, Scene) and original.imu:
        changes["imu"] = jax.tree.map(cut, padded.imu, original.imu)
    if isinstance(original, Scene) and original.rig and padded.rig:
        changes["rig"] = dataclasses.replace(original.rig, cam_from_rig=padded.rig.cam_from_rig)
    return dataclasses.replace(original, **changes)


def unstack[Model: (Scene, DepthScene, PoseGraph, Problem)](batch: Model, originals: Sequence[Model]) -> list[Model]:
    """Undoes `stack`: each original model with its poses, cameras and points from `batch`."""
    return [unpad(jax.tree.map(operator.itemgetter(i), batch), model) for i, model in enumerate(originals)]
