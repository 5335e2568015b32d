"""Brings a model into the frame of its priors, where the two differ by more than a solver's steps can bridge."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxba.arrays import Array, exact_products, is_float, is_traced
from jaxba.models.gauge.priors_frame import Limits, align, limits, pairs_of, priors_alone
from jaxba.models.gauge.robust_fit import median
from jaxba.models.gauge.roles import IN_THE_WORLD, Measures
from jaxba.models.scene.origin import Origin, far_remainders
from jaxba.models.scene.priors import Prior
from jaxba.models.scene.scene import Scene
from jaxba.solver.problem import Problem

_SCENE_FIELDS = "local_priors", "local_extrinsics", "local_points", "rig", "origin", "depth_fit", "imu"


def _with_values[Model: (Scene, Problem)](model: Model, values: dict[str, Array]) -> Model:
    return model.with_values((model if isinstance(model, Problem) else model.to_problem()).values | values)


def _aligned_on_host[Model: (Scene, Problem)](model: Model, priors: Problem, allowed: Limits) -> Model:
    wide = jax.tree.map(lambda x: np.asarray(x, float if is_float(x) else None), priors)
    with np.errstate(all="ignore"):  # what is unobserved may hold anything
        values, needed, refused = align(wide, jax.device_get(allowed))
    if refused:
        raise ValueError(
            "most position priors give one and the same position, which would shrink the scene to a point; "
            "leave out the repeated fixes, or keep just one of them"
        )
    if not needed:
        return model
    # Far from the origin, float32 could not hold the values.
    near = {name: x.astype(priors.values[name].dtype) for name, x in values.items()}
    if isinstance(model, Problem):
        far = any(f.measures is Measures.POSITION and far_remainders(f.data) is not None for f in wide.factors)
        return model.with_values(values if far else near)
    origin = model.origin and Origin.at(model.origin.position, model.local_extrinsics, model.local_points)
    moved = _with_values(dataclasses.replace(model, origin=origin), values)
    moved = moved.replace(rig_from_world=moved.rig_from_world, points=moved.points)
    dtype = model.local_points.dtype
    poses, points = moved.rig_from_world.astype(dtype), moved.points.astype(dtype)
    return moved if moved.origin else moved.replace(rig_from_world=poses, points=points)


def _near_far_priors(scene: Scene, priors: Problem) -> Scene:
    """For a traced scene: the same values, but with its origin and its priors as they will be once it has moved."""
    pairs, old = pairs_of(priors), scene.origin.position if scene.origin else np.zeros(3, np.float32)
    middle = jax.lax.stop_gradient(old + median(pairs.target, pairs.is_place & (pairs.weights > 0)))
    position = jax.lax.reduce_precision(middle, 8, 23)  # a float32 number, as an origin must be

    def relative(prior: Prior) -> Prior:
        if prior.measures is not Measures.POSITION:
            return prior
        data = jnp.asarray(prior.data) - (position - old)[None]
        if prior.remainders is not None and data.dtype == np.float32:
            data += prior.remainders
        return dataclasses.replace(prior, data=data, remainders=jax.tree.map(jnp.zeros_like, prior.remainders))

    origin = Origin.at(position, scene.local_extrinsics, scene.local_points)
    return dataclasses.replace(scene, origin=origin, local_priors=tuple(map(relative, scene.local_priors)))


@jax.jit
@exact_products
def _traced_changes(model: Any, priors: Problem, allowed: Limits) -> dict[str, Any]:
    """The fields of the model that change. Priors that the host would refuse get NaN for their data."""
    is_scene, arrived, targets = isinstance(model, Scene), model, None
    if is_scene and any(prior.remainders is not None for prior in model.local_priors):
        arrived = _near_far_priors(model, priors)
        targets = priors_alone(arrived.to_problem())
        model = dataclasses.replace(model, origin=model.origin or jax.tree.map(jnp.zeros_like, arrived.origin))
    values, needed, refused = align(priors, allowed, targets)
    names = _SCENE_FIELDS if is_scene else ("factors", "variables")
    new, old = ({name: getattr(x, name) for name in names} for x in (_with_values(arrived, values), model))
    changes = jax.tree.map(lambda x, y: y if x is y else jnp.where(needed, x, y).astype(y.dtype), new, old)
    checked = (
        dataclasses.replace(x, data=jnp.where(refused, np.nan, x.data)) if x.measures in IN_THE_WORLD else x
        for x in changes[names[0]]
    )
    return changes | {names[0]: tuple(checked)}


def in_frame_of_priors[Model: (Scene, Problem)](model: Model, problem: Problem, allowed: Limits | None = None) -> Model:
    """`align_to_priors`, as far as what is fixed or measured in the model's `problem` allows."""
    priors, allowed = priors_alone(problem), allowed or limits(problem)
    if not priors.factors or not (is_traced(allowed.may_move) or allowed.may_move):
        return model
    if not is_traced(priors, allowed):
        return _aligned_on_host(model, priors, allowed)
    bare = model if isinstance(model, Problem) else dataclasses.replace(model, ticket=None)
    changes = _traced_changes(bare, priors, allowed)
    for name in changes.keys() - {"origin"}:  # indices that were concrete stay so, for the plan
        changes[name] = jax.tree.map(lambda x, old: x if is_float(old) else old, changes[name], getattr(model, name))
    return dataclasses.replace(model, **changes)


def align_to_priors(scene: Scene, *, rescale: bool = True) -> Scene:
    """The scene, moved by the similarity that fits its priors on position, orientation and gravity, wild ones apart.

    It is returned as it is if it already lies in their frame. `solve` does this by itself unless poses or points are
    fixed, so call it before fixing some.

    Raises:
        ValueError: If most priors give the same position for things that are apart.
    """
    problem = scene.to_problem()
    return in_frame_of_priors(
        scene, problem, limits(problem)._replace(may_move=np.True_, may_rescale=np.bool_(rescale and not scene.imu))
    )
