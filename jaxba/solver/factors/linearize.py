"""The quadratic model of the cost at given values."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Float

from jaxba.arrays import Array, PerAxis, Values, add_at, dot, positive, pytree, static
from jaxba.solver.backend.fusion import together, unfused
from jaxba.solver.devices import collectives
from jaxba.solver.factors.linearized import LinearizedFactor, PerValue, lower_triangle
from jaxba.solver.factors.recomputed import RecomputedFactor
from jaxba.solver.factors.row_model import RowModel
from jaxba.solver.factors.stored import StoredFactor
from jaxba.solver.factors.tiles import TiledProblem, offsets
from jaxba.solver.factors.vectors import Vector, to_vector
from jaxba.solver.manifolds import DepthDamping, Spacing


@pytree
class System:
    """The model, in which the eliminated unknowns are measured along `axes` if there are any."""

    gradient: Vector
    diagonal: Vector  # of the Gauss-Newton Hessian
    free: Vector  # of booleans: neither fixed nor without information
    factors: list[LinearizedFactor]  # those with any unknowns
    eliminated: dict[tuple[int, int], Float[Array, "n"]]  # the lower triangle of each diagonal block
    limit: Float[Array, "n"] | None  # on the last axis of the eliminated step
    spacing: Spacing | None
    axes: Partial | None  # gives `Anchors.axes`
    shapes: tuple[tuple[str, tuple[int, int]], ...] = static()  # the count and width of each reduced variable, in order

    @property
    def reduced_factors(self) -> list[LinearizedFactor]:
        return [factor for factor in self.factors if factor.c]

    @property
    def coupling_factors(self) -> list[LinearizedFactor]:
        """Those whose rows have both reduced unknowns (c of them) and eliminated ones (e)."""
        return [factor for factor in self.factors if factor.c and factor.e]

    def along_axes(self, gradient: PerAxis) -> PerAxis:
        """Converts a gradient from the variable's own steps to the model's."""
        return [dot(axis, gradient) for axis in self.axes()] if self.axes else gradient

    def from_axes(self, step: PerAxis) -> PerAxis:
        """Converts a step from the model's to the variable's own."""
        return [dot(entries, step) for entries in zip(*self.axes())] if self.axes else step

    def own_step(self, step: Vector) -> Vector:
        # A far point's depth step is mostly rounding. Recomputed for x, y and z, it could differ and push it sideways.
        return Vector(step.reduced, self.from_axes(unfused(together(step.eliminated))))


def _factors_at(
    problem: TiledProblem,
    values: Values,
    curvature: Array | None = None,
    depth_damping: DepthDamping | None = None,
    narrow: type[RecomputedFactor] = RecomputedFactor,
) -> list[LinearizedFactor]:
    kinds = [StoredFactor if factor.wide_size else narrow for factor in problem.factors]
    factors = [kind.at(problem, number, values, curvature, depth_damping) for number, kind in enumerate(kinds)]
    return [factor for factor in factors if factor.c + factor.e]


def unfixed_vector(problem: TiledProblem) -> Vector:
    return to_vector(problem, {name: variable.unfixed() for name, variable in problem.variables.items()})


def linearize(
    problem: TiledProblem,
    values: Values,
    curvature: Float[Array, ""] | None = None,
    damping: Float[Array, ""] | None = None,
    narrow: type[RecomputedFactor] = RecomputedFactor,
) -> System:
    """The Gauss-Newton model.

    Args:
        curvature: This share of the rest of the true Hessian is added: 1 is exact.
        damping: Levenberg-Marquardt's. The model then damps the depths of anchored points, the more the nearer.
        narrow: What answers for the factors that are not wide.
    """
    dtype = next(iter(values.values())).dtype
    starts, size = offsets(problem.variables)
    variable = problem.variables[problem.eliminated] if problem.eliminated else None
    width, count = (variable.width, len(variable)) if variable is not None else (0, 0)
    pairs = lower_triangle(width)
    reduced = jnp.zeros((size, 2), dtype)
    eliminated = [jnp.zeros(count, dtype)] * (width + len(pairs) + (curvature is not None) * width)
    along_rays = [jnp.zeros(count, dtype)] * 2
    axes = row_axes = limit = spacing = depth_damping = None
    if variable is not None and (anchors := variable.anchors):
        rays = anchors.rays(values[str(problem.eliminated)], values[anchors.variable])
        axes, row_axes = Partial(anchors.axes, rays), Partial(anchors.axes, PerValue(rays, (width,)))
        distance = anchors.typical_distance(rays)
        depth_damping = None if damping is None else anchors.depth_damping(damping, distance)
    elif variable is not None and variable.manifold.limit and variable.axes is None:
        limit = jax.vmap(variable.manifold.limit)(values[str(problem.eliminated)])

    factors = []
    for factor in _factors_at(problem, values, curvature, depth_damping, narrow):
        has_depth = bool(axes and factor.e and factor.factor.depth)
        factor, (terms, by_value) = factor.first_terms(
            row_axes if factor.e else None, len(eliminated) + 2 * has_depth if factor.e else 0
        )
        factors.append(factor)
        if factor.c:
            reduced += add_at(size, terms.places, terms.values.reshape(-1, 2, factor.c).mT)
        if factor.e:
            eliminated = [total + term for total, term in zip(eliminated, by_value)]
        if has_depth:
            along_rays = [total + term for total, term in zip(along_rays, by_value[-2:])]
    if variable is not None and variable.anchors:
        perspective = jnp.clip(jnp.where(along_rays[1] > 0, along_rays[0] / positive(along_rays[1]), 1), 0, 1)
        limit, spacing = variable.anchors.limit(perspective), Spacing(perspective, distance)

    reduced, blocks = collectives.total(reduced), dict(zip(pairs, eliminated[width:]))
    reduced = reduced.T
    diagonals = Vector(reduced[1], eliminated[width + len(pairs) :] or [blocks[i, i] for i in range(width)])
    free = jax.tree.map(lambda is_unfixed, d: is_unfixed & (d > 0), unfixed_vector(problem), diagonals)
    gradients = Vector(reduced[0], eliminated[:width])
    shapes = tuple((name, (len(v), v.width)) for name in starts if (v := problem.variables[name]).width)
    return System(gradients, diagonals, free, factors, blocks, limit, spacing, axes, shapes)


def summed(factors: list[LinearizedFactor], like: Vector, method: Callable[..., Array], *arguments: Any) -> Vector:
    """The sum over all rows of a method of `RowModel` that gives c + e numbers. Its reduced part is this device's."""
    total = jax.tree.map(jnp.zeros_like, like)
    for factor in factors:
        terms, by_value = factor.sum(method, *arguments, eliminated=factor.e)
        reduced = total.reduced + (add_at(len(like.reduced), *terms) if factor.c else 0)
        total = Vector(reduced, [x + y for x, y in zip(total.eliminated, by_value)] or total.eliminated)
    return total


def gradient(problem: TiledProblem, values: Values) -> Vector:
    """The gradient alone, along each variable's own steps. Its reduced part is this device's share."""
    steps = {name: jnp.zeros((len(v), v.width), values[name].dtype) for name, v in problem.variables.items()}
    return summed(_factors_at(problem, values), to_vector(problem, steps), RowModel.gradient)
