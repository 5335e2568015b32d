"""One Gauss-Newton step by itself, as the layers inside networks take it: with the caller's damping and no guards."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxba.arrays import Array, Values, add_at, cast_floats, exact_products
from jaxba.solver.checks import has_sound_rows
from jaxba.solver.factors.blocks import BlockFactor
from jaxba.solver.factors.linearize import System, linearize, unfixed_vector
from jaxba.solver.factors.tiles import TiledProblem, tile
from jaxba.solver.factors.vectors import Vector, from_vector
from jaxba.solver.job import in_range
from jaxba.solver.linear import dense
from jaxba.solver.linear.schur import eliminate
from jaxba.solver.manifolds import POSE
from jaxba.solver.plan import layout_of
from jaxba.solver.problem import Problem, Slot, Variable

# What to add to the reduced matrix, given that matrix before and after the elimination.
Damping = Callable[[Float[Array, "reduced reduced"], Float[Array, "reduced reduced"]], Float[Array, "reduced reduced"]]


def diagonal_damping(added: Array, share: Array, before: Array, after: Array) -> Float[Array, "reduced reduced"]:
    """A number and a share of the diagonal before the elimination."""
    return jnp.diag(added + share * before.diagonal())


def reduced_diagonal_damping(added: Array, share: Array, before: Array, after: Array) -> Float[Array, "..."]:
    """The same with the diagonal after it."""
    return diagonal_damping(added, share, after, after)


class Joint(NamedTuple):
    """For each group of the first factor, the one pose that its residual takes in place of its first two slots.

    The rows then have half as many derivatives to compute, and the backward pass a quarter of the work.
    """

    poses: Float[Array, "groups 3 4"]
    jacobians: tuple[Float[Array, "groups 6 6"], ...]  # of that pose's step, by each slot's


def _tiled(problem: Problem) -> TiledProblem:
    factors = (in_range(problem, factor) for factor in problem.factors)
    tiles = tuple(tile(factor, problem.variables, layout_of(problem, factor), 0) for factor in factors)
    return TiledProblem(problem.variables, tiles, np.True_).for_derivatives()


def _linearized(problem: Problem, tiled: TiledProblem, joint: Joint) -> System:
    """The rows are linearised in the joints, whose steps are then replaced by those of the problem's own unknowns."""
    (first, *others), poses = problem.factors, problem.variables[problem.factors[0].slots[0].variable]
    slots = Slot("joints", np.arange(len(joint.poses), dtype=np.int32)), *first.slots[2:]
    variables = problem.variables | {"joints": Variable(joint.poses, POSE, axes=None if poses.width else ())}
    inner = _tiled(Problem(variables, (dataclasses.replace(first, slots=slots), *others)))
    system, free = linearize(inner, inner.values, narrow=BlockFactor), unfixed_vector(tiled)
    gradient = diagonal = jnp.zeros(len(free.reduced), joint.poses.dtype)
    if factors := system.reduced_factors:
        columns, own = tiled.factors[0].columns, jnp.concatenate(list(map(poses.select_axes, joint.jacobians)), 2)
        rest = np.eye(columns.shape[1] - own.shape[2], dtype=own.dtype)
        basis = jax.vmap(jax.scipy.linalg.block_diag, (0, None))(own if poses.width else own[:, :0], rest)
        factors = [factor := factors[0].substituted(columns, basis)]  # type: ignore[attr-defined]
        gradient = add_at(len(gradient), columns, factor.gradients)
    # A value whose rows all have a weight of zero stays free, since those weights have a derivative.
    vectors = Vector(gradient, system.gradient.eliminated), Vector(diagonal, system.diagonal.eliminated), free
    return System(*vectors, factors, system.eliminated, None, None, None, ())


@exact_products
def stepped(problem: Problem, joint: Joint, damping: Damping, point_damping: Float[Array, "..."]) -> Values:
    """The values after the step, or NaN if an index, a weight or a value is bad.

    Only the first factor may read reduced unknowns. `point_damping` is added to the eliminated diagonal. If the reduced
    matrix is not positive definite, only the eliminated values move.
    """
    dtype = jnp.result_type(*problem.values.values())
    given, (problem, joint) = problem, cast_floats((problem, joint), dtype)
    tiled = _tiled(problem)
    system = _linearized(problem, tiled, joint)
    added = [jnp.ravel(point_damping).astype(dtype)] * len(system.diagonal.eliminated)
    reduced = eliminate(system, Vector(jnp.zeros_like(system.diagonal.reduced), added))

    def solve_reduced(right: Array, _: Array) -> tuple[Array, None]:
        if not reduced.size:
            return right, None
        matrix = dense.reduced_matrix(reduced, differentiable=True)
        added = damping(dense.matrix_before_elimination(reduced), matrix).astype(dtype)
        constant = lax.stop_gradient(matrix + added)
        free = system.free.reduced & (constant.diagonal() != 0)
        inverse, positive = dense.factored(constant, constant.diagonal(), free)

        def solve(_: Callable[[Array], Array], b: Array) -> Array:
            return positive * inverse(b)

        # A product with the matrix has a far cheaper derivative than the matrix itself.
        return lax.custom_linear_solve(lambda x: reduced.multiply(x) + added @ x, right, solve, symmetric=True), None

    steps = from_vector(tiled, reduced.solve(jax.tree.map(jnp.negative, system.gradient), solve_reduced)[0])
    # A value that is not finite makes the pivots so too, and `eliminate` would then hold it still without a sign.
    sound = has_sound_rows(problem) & jnp.all(point_damping >= 0) & jnp.isfinite(system.gradient.dot(system.gradient))
    moved = tiled.retract(tiled.values, steps)

    def result(name: str) -> Array:
        variable = given.variables[name]
        kept = variable.choose(variable.unfixed(), jnp.where(sound, moved[name], np.nan), variable.values)
        return kept.astype(variable.values.dtype)

    return {name: result(name) for name in given.variables}
