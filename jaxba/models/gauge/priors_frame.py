"""Finds the similarity from a problem's frame to that of its priors. It runs in NumPy, or under a trace."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, Values, all_finite, is_traced, namespace, stop_gradient, where
from jaxba.geometry import se3, so3
from jaxba.geometry.similarity import Similarity
from jaxba.models.gauge.robust_fit import Pairs, fit_robustly, median
from jaxba.models.gauge.roles import IN_THE_WORLD, Measures, Role, measures, moved, scene_names
from jaxba.solver.problem import Problem, Variable
from jaxba.solver.rows import readers

# A problem is in another frame if a similarity takes away all but this share of its priors' squared error.
_LEFT = 0.1


class Limits(NamedTuple):
    """What a problem allows."""

    may_move: Bool[Array, ""]
    may_rescale: Bool[Array, ""]
    has_length: Bool[Array, ""]  # a prior gives one, so that its size is safe whatever the positions say
    gravity: Float[Array, "3"] | None = None  # if a factor feels it, the problem may only turn about it


def limits(problem: Problem) -> Limits:
    """A problem with fixed cameras or points stays where it is. Measured depths and fixed rigs keep its scale."""

    def any_of(choices: list[Any]) -> Bool[Array, ""]:
        """It is concrete unless a traced choice decides it."""
        if any(not is_traced(x) and np.asarray(x).any() for x in choices):
            return np.True_
        return namespace(choices).asarray([namespace(x).any(x) for x in choices]).any()

    held, lengths = [], [f.prior for f in problem.factors if measures(problem, f) is Measures.LENGTH]
    gravity = next((f.parameters for f in problem.factors if measures(problem, f) is Measures.ACCELERATION), None)
    sized: list[Any] = [not all(lengths), gravity is not None]
    for role, name in scene_names(problem).items():
        variable = problem.variables[name]
        fixed = np.zeros(len(variable), bool) if variable.fixed is None else variable.fixed
        if role is Role.MOUNT:  # a reference sensor alone is held only to define the rig's axes
            sized += [not variable.width, (fixed.sum() > 1) & fixed & (variable.values[..., 3] != 0).any(1)]
        else:
            held += [variable.axes is not None, fixed]
    return Limits(~any_of(held), ~any_of(sized), np.bool_(any(lengths)), gravity)


def priors_alone(problem: Problem) -> Problem:
    """The values that a similarity moves, and the priors that tie them to the world."""
    variables = {name: problem.variables[name] for name in scene_names(problem).values()}
    factors = (f for f in problem.factors if variables and measures(problem, f) in IN_THE_WORLD and len(f.data))
    return Problem({name: Variable(v.values, v.manifold, role=v.role) for name, v in variables.items()}, tuple(factors))


def _finite(x: Float[Array, "n ..."]) -> Float[Array, "n ..."]:
    return where(all_finite(x), x, 0)


def pairs_of(priors: Problem) -> Pairs:
    """Rows that are masked, or that say nothing along some axis, get no weight."""
    xp, found = namespace(priors), []
    for factor in priors.factors:
        axes = xp.ones((len(factor.data), 1), factor.data.dtype) if factor.information is None else factor.information
        axes = axes if axes.ndim == 2 else axes.diagonal(0, 1, 2)
        kept = (axes > 0).all(1) & all_finite(factor.data) & factor.active()
        weights, data = xp.where(kept, 1 / (1 / where(kept, axes, 1)).mean(1), 0), where(kept, factor.data, 0)
        weights *= 1 if factor.weights is None else factor.weights
        own, *mount = (_finite(x.read(priors.values[x.name])) for x in readers(priors, factor))
        own = se3.compose(mount[0], own) if mount else own
        if factor.measures is Measures.POSITION:
            rows = own if own.ndim == 2 else se3.center(own), data, weights
        elif factor.measures is Measures.DIRECTION:
            rows = so3.apply(own[..., :3].mT, data[:, :3]), data[:, 3:], weights
        else:
            rows = own[..., :3].reshape(-1, 3), data.reshape(-1, 3), xp.repeat(weights, 3)
        found.append((np.full(len(rows[0]), factor.measures is Measures.POSITION), *rows))
    return Pairs(*map(xp.concatenate, zip(*found)))


def _would_collapse(priors: Problem, pairs: Pairs) -> Bool[Array, ""]:
    """Whether most positions are one and the same, for things that are clearly apart. A tripod's cameras are not."""
    if not (name := scene_names(priors).get(Role.POINT)):
        return np.False_
    xp, places, points = namespace(pairs), pairs.is_place & (pairs.weights > 0), priors.values[name]
    same = places & (pairs.weights * ((pairs.target - median(pairs.target, places)[None]) ** 2).sum(1) < 1e-6)
    middle, points = median(pairs.source, same), _finite(points[:: len(points) // 1000 + 1])
    apart = median(xp.linalg.norm(pairs.source - middle[None], axis=1), same)
    depth = median(xp.linalg.norm(points - middle[None], axis=1), (points != 0).any(1))
    return (2 * same.sum() > places.sum()) & (apart > 0.03 * depth)


def _moved(variable: Variable, similarity: Similarity) -> Array:
    """Values that are not finite, or not poses, are left as they are."""
    values, sound = _finite(variable.values), all_finite(variable.values)
    if variable.role is Role.CAMERA:  # distance would magnify a rotation's rounding
        sound = so3.is_near_rotation(values[..., :3])
        values = se3.from_parts(so3.project(where(sound, values[..., :3], 0)), values[..., 3])
    return where(sound, moved(variable.role, values, similarity.for_all()), variable.values)


class Alignment(NamedTuple):
    values: Values  # in the frame of the priors
    needed: Bool[Array, ""]  # and allowed
    refused: Bool[Array, ""]  # the priors would shrink the problem to a point


def align(priors: Problem, allowed: Limits, targets: Problem | None = None) -> Alignment:
    """`targets` is the same problem with its priors relative to another origin, which the values then get too."""
    given, xp = pairs_of(priors), namespace(priors, allowed)
    pairs = pairs_of(targets) if targets else given
    similarity, trust = fit_robustly(pairs, allowed.may_rescale, stop_gradient(allowed.gravity))
    collapses = _would_collapse(*((priors, given) if xp is np else jax.lax.stop_gradient((priors, given))))
    refused = allowed.may_move & allowed.may_rescale & ~allowed.has_length & collapses
    before = (trust * given.weights * ((given.source - given.target) ** 2).sum(1)).sum()
    elsewhere = (trust * pairs.errors(similarity)).sum() + 3 * (pairs.weights > 0).sum() < _LEFT * before
    values = {name: _moved(variable, similarity) for name, variable in priors.variables.items()}
    return Alignment(values, allowed.may_move & ~refused & elsewhere, refused)
