"""The quadratic model of the cost at given values."""

import operator

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxba.arrays import Array, pytree, static
from jaxba.models.gauge import anchors
from jaxba.solver.devices import collectives
from jaxba.solver.factors.layout import add_at, dot
from jaxba.solver.factors.recomputed import Part, PerValue, lower_triangle
from jaxba.solver.factors.row_model import RowModel
from jaxba.solver.factors.scalarize import shared
from jaxba.solver.factors.tiles import TiledProblem, Values
from jaxba.solver.factors.vectors import Vector, offsets, to_vector
from jaxba.solver.kernels import together


@pytree
class System:
    """The model, in which the eliminated unknowns are measured along `axes` if there are any."""

    gradient: Vector
    diagonal: Vector  # of the Gauss-Newton Hessian
    free: Vector  # of booleans: neither fixed nor without information
    parts: list[Part]  # those with reduced unknowns
    other_parts: list[Part]  # those with only eliminated ones
    eliminated: dict[tuple[int, int], Float[Array, "n"]]  # the lower triangle of each diagonal block
    limit: Float[Array, "n"] | None  # on the last axis of the eliminated step
    perspective: Float[Array, "n"] | None  # of anchored points: see `anchors`
    axes: list[list[Float[Array, "n"]]] | None
    shapes: tuple[tuple[str, tuple[int, int]], ...] = static()  # the count and width of each reduced variable, in order

    def along_axes(self, gradient: list[Float[Array, "n"]]) -> list[Float[Array, "n"]]:
        """Converts a gradient from the variable's own steps to the model's."""
        return [dot(axis, gradient) for axis in self.axes] if self.axes else gradient

    def from_axes(self, step: list[Float[Array, "n"]]) -> list[Float[Array, "n"]]:
        """Converts a step from the model's to the variable's own."""
        return [dot(entries, step) for entries in zip(*self.axes)] if self.axes else step

    def own_step(self, step: Vector) -> Vector:
        # A far point's depth step is mostly rounding. Recomputed for x, y and z, it could differ and push it sideways.
        return Vector(step.reduced, self.from_axes(jax.lax.optimization_barrier(together(step.eliminated))))


def linearize(
    problem: TiledProblem,
    values: Values,
    curvature: Float[Array, ""] | None = None,
    damping: Float[Array, ""] | None = None,
) -> System:
    """The Gauss-Newton model.

    Args:
        curvature: This share of the rest of the true Hessian is added: 1 is exact.
        damping: Levenberg-Marquardt's. The model then damps the depths of anchored points, the more the nearer.
    """
    dtype = next(iter(values.values())).dtype
    starts, size = offsets(problem)
    variable = problem.variables[problem.eliminated] if problem.eliminated else None
    width, count = (variable.width, len(variable)) if variable is not None else (0, 0)
    pairs = lower_triangle(width)
    reduced = jnp.zeros((size, 2), dtype)
    eliminated = [jnp.zeros(count, dtype)] * (width + len(pairs) + (curvature is not None) * width)
    along_rays = [jnp.zeros(count, dtype)] * 2
    axes = limit = perspective = depth_damping = None
    if problem.eliminated and variable is not None and variable.anchors:
        axes = anchors.ray_axes(values[problem.eliminated], values[variable.anchors.variable], variable.anchors)
        depth_damping = None if damping is None else anchors.depth_damping(damping, axes[-1], variable.anchors)
    elif problem.eliminated and variable is not None and variable.manifold.limit and variable.axes is None:
        limit = jax.vmap(variable.manifold.limit)(values[problem.eliminated])

    parts = [Part.at(problem, number, values, curvature, depth_damping) for number in range(len(problem.factors))]
    row_axes = axes and PerValue(jax.tree.leaves(axes), (width, width))
    for part in (part for part in parts if part.c + part.e):
        has_depth = bool(axes and part.e and part.factor.depth)
        terms = operator.methodcaller("map", RowModel.first_terms, row_axes, jax.tree.map(shared, curvature))
        by_group, by_value = part.sum(terms, len(eliminated) + 2 * has_depth if part.e else 0)
        if part.c:
            reduced += add_at(size, part.columns, by_group.reshape(-1, 2, part.c).mT)
        if part.e:
            eliminated = [total + term for total, term in zip(eliminated, by_value)]
        if has_depth:
            along_rays = [total + term for total, term in zip(along_rays, by_value[-2:])]
    if axes:
        known = along_rays[1] > 0
        perspective = jnp.clip(jnp.where(known, along_rays[0] / jnp.where(known, along_rays[1], 1), 1), 0, 1)
        limit = anchors.outward_limit(perspective)

    reduced, blocks = collectives.total(reduced), dict(zip(pairs, eliminated[width:]))
    diagonals = Vector(reduced[:, 1], eliminated[width + len(pairs) :] or [blocks[i, i] for i in range(width)])
    unfixed = to_vector(problem, {name: variable.unfixed() for name, variable in problem.variables.items()})
    free = jax.tree.map(lambda is_unfixed, d: is_unfixed & (d > 0), unfixed, diagonals)
    gradients = Vector(reduced[:, 0], eliminated[:width])
    shapes = tuple((name, (len(v), v.width)) for name in starts if (v := problem.variables[name]).width)
    kinds = [part for part in parts if part.c], [part for part in parts if part.e and not part.c]
    return System(gradients, diagonals, free, *kinds, blocks, limit, perspective, axes, shapes)


def gradient(problem: TiledProblem, values: Values) -> Vector:
    """The gradient alone, along each variable's own steps. Its reduced part is this device's share."""
    steps = {name: jnp.zeros((len(v), v.width), values[name].dtype) for name, v in problem.variables.items()}
    total = to_vector(problem, steps)
    reduced, eliminated = total.reduced, total.eliminated
    parts = (Part.at(problem, number, values) for number in range(len(problem.factors)))
    for part in (part for part in parts if part.c + part.e):
        by_group, by_value = part.sum(lambda chunk: chunk.map(RowModel.gradient), part.e)
        if part.c:
            reduced += add_at(len(reduced), part.columns, by_group)
        if part.e:
            eliminated = [total + term for total, term in zip(eliminated, by_value)]
    return Vector(reduced, eliminated)
