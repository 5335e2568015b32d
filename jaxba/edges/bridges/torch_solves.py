"""One call for each kind of scene, on tensors.

Each takes the arguments of its constructor and the keywords of `jaxba.solve`. If `extrinsics` has a leading batch axis,
the members are solved together. Numbers, and whatever describes cameras or the graph without that axis, serve them all.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxba.edges.bridges.torch_bridge import wrap
from jaxba.models.scene.inverse_depth import DepthScene
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve

Tensor = Any
_OPTIONS = inspect.signature(solve).parameters.keys() - {"model"}

# With this many axes, an argument cannot have one for the batch.
_SHARED_RANKS = {
    **dict.fromkeys(["image_index", "point_index", "camera_index", "frame_index", "sensor_index", "rig_reference"], 1),
    **dict.fromkeys(["hosts", "targets", "patch_frames", "patch_index", "distortion", "image_size"], 1),
    **{"intrinsics": 2, "patch_pixels": 2, "cam_from_rig": 3},
}


class Solution(NamedTuple):
    """The refined values and the outcome, with the batch's axis first if there is one.

    Bad values do not raise. They give the status `INVALID_INPUT`, the input back, and a zero gradient.
    """

    extrinsics: Tensor  # [images, 3, 4]
    intrinsics: Tensor  # [3, 3] or [cameras, 3, 3]
    distortion: Tensor | None  # [k] or [cameras, k]
    points: Tensor | None  # [points, 3]
    inverse_depths: Tensor | None  # [frames, height, width] or [patches]
    cost: Tensor
    initial_cost: Tensor
    iterations: Tensor
    status: Tensor  # compares with jaxba.Status
    converged: Tensor
    gradient_status: Tensor | None  # compares with jaxba.GradientStatus; only with check_gradient=True


def _on_tensors(construct: Callable[..., Any]) -> Callable[..., Solution]:
    def call(*arguments: Any, check_gradient: bool = False, **keywords: Any) -> Solution:
        options = {name: keywords.pop(name) for name in keywords.keys() & _OPTIONS}
        given = inspect.signature(construct).bind(*arguments, **keywords).arguments
        given |= given.pop("options", {})
        paths, structure = jax.tree.flatten_with_path(dict(given))
        leaves = [leaf for _, leaf in paths]

        def one(batched: dict[int, Any]) -> Solution:
            member = jax.tree.unflatten(structure, [batched.get(i, leaf) for i, leaf in enumerate(leaves)])
            result = solve(construct(**member), **options)
            values = (getattr(result.solution, name, None) for name in Solution._fields[:5])
            outcome = result.cost, result.initial_cost, result.iterations, result.status_code, result.converged
            return Solution(*values, *outcome, result.gradient_code if check_gradient else None)  # type: ignore[call-arg]

        if given["extrinsics"].ndim != 4:
            return one({})
        ranks = (_SHARED_RANKS.get(path[0].key, 0) for path, _ in paths)
        return jax.vmap(one)({i: x for i, (x, rank) in enumerate(zip(leaves, ranks)) if getattr(x, "ndim", 0) > rank})

    call.__doc__ = f"Solves `jaxba.{construct.__qualname__}(...)` on tensors, with the keywords of `jaxba.solve`."
    return wrap(call)


solve_tracks = _on_tensors(Scene.from_tracks)
solve_observations = _on_tensors(Scene.from_observations)
solve_depth_maps = _on_tensors(DepthScene.from_depth_maps)
solve_patches = _on_tensors(DepthScene.from_patches)
