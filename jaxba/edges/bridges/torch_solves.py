"""One call for each kind of scene, on tensors.

Each takes the arguments of its constructor and the keywords of `jaxba.solve`. If `extrinsics` has a leading batch axis,
the members are solved together. Numbers, and whatever describes cameras or the graph without that axis, serve them all.
Tensors are padded to standard sizes, unless a `plan` is given.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxba.edges.bridges.torch_bridge import torch, wrap
from jaxba.edges.bridges.torch_padding import SHARED_RANKS, padded
from jaxba.models.depth.scene import DepthScene
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve

Tensor = Any
_OPTIONS = inspect.signature(solve).parameters.keys() - {"model"}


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


def _solve(
    given: dict[str, Any], options: dict[str, Any], construct: Callable[..., Any], check_gradient: bool
) -> Solution:
    paths, structure = jax.tree.flatten_with_path(given)
    leaves = [leaf for _, leaf in paths]

    def one(batched: dict[int, Any]) -> Solution:
        member = jax.tree.unflatten(structure, [batched.get(i, leaf) for i, leaf in enumerate(leaves)])
        result = solve(construct(**member), **options)
        values = (getattr(result.solution, name, None) for name in Solution._fields[:5])
        outcome = result.cost, result.initial_cost, result.iterations, result.status_code, result.converged
        return Solution(*values, *outcome, result.gradient_code if check_gradient else None)  # type: ignore[call-arg]

    if given["extrinsics"].ndim != 4:
        return one({})
    ranks = (SHARED_RANKS.get(path[0].key, 0) for path, _ in paths)
    return jax.vmap(one)({i: x for i, (x, rank) in enumerate(zip(leaves, ranks)) if getattr(x, "ndim", 0) > rank})


_solve_on_tensors = wrap(_solve)


def _on_tensors(construct: Callable[..., Any]) -> Callable[..., Solution]:
    @torch.compiler.disable
    def call(*arguments: Any, check_gradient: bool = False, **keywords: Any) -> Solution:
        options = {name: keywords.pop(name) for name in keywords.keys() & _OPTIONS}
        given = dict(inspect.signature(construct).bind(*arguments, **keywords).arguments)
        given |= given.pop("options", {})
        given, options, cuts = padded(given, options)
        solution = _solve_on_tensors(given, options, construct, check_gradient)
        return solution._replace(**{name: getattr(solution, name)[cut].contiguous() for name, cut in cuts.items()})

    call.__doc__ = f"Solves `jaxba.{construct.__qualname__}(...)` on tensors, with the keywords of `jaxba.solve`."
    return call


solve_tracks = _on_tensors(Scene.from_tracks)
solve_observations = _on_tensors(Scene.from_observations)
solve_depth_maps = _on_tensors(DepthScene.from_depth_maps)
solve_patches = _on_tensors(DepthScene.from_patches)
