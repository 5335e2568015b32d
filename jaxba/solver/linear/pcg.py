"""Preconditioned conjugate gradient on the reduced system, which is never formed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

from jaxba.arrays import IN_BOUNDS, Array, add_at, outer, take, where
from jaxba.solver.backend.inverses import invert_small
from jaxba.solver.backend.packing import loop_in_rounds
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.devices import collectives
from jaxba.solver.factors.linearized import LinearizedFactor
from jaxba.solver.linear.recycling import Directions
from jaxba.solver.linear.schur import Reduced

Operator = Callable[[Array], Array]

# The rest of an LM iteration costs about as much as this many PCG steps, so stopping PCG sooner saves little.
_FEWEST = 10
# With a slack, each direction of a gauge may cost a step or two of slightly negative curvature. Many more mean that the
# matrix is singular along directions that the right-hand side has a part in, and that PCG will never converge.
_MOST_NEGATIVE = 16


class Report(NamedTuple):
    iterations: Int[Array, ""]
    positive: Bool[Array, ""]  # no direction of negative curvature was met
    directions: Directions | None = None
    finished: Bool[Array, ""] = np.True_  # it did not run into the limit on iterations
    singular: Bool[Array, ""] = np.False_  # it gave up, after many steps whose curvature was lost in the slack


def block_preconditioner(reduced: Reduced) -> Partial:
    """Inverts S on each group's own unknowns, such as one image's pose and intrinsics together.

    Groups may overlap, as with shared intrinsics: each then uses the variable's whole diagonal block, and a share of
    its residual (additive Schwarz).
    """
    size, free, dtype = reduced.size, reduced.system.free.reduced, reduced.damping.dtype
    factors, roots = reduced.system.reduced_factors, reduced.row_roots()
    matrices = collectives.total([factor.reduced_blocks(roots) for factor in factors])
    # Row i of a table holds the entries of S that lie within the value of unknown i, and last how many groups have it.
    width = max(width for _, (_, width) in reduced.system.shapes)
    layouts, tables = [_within_slots(factor, width) for factor in factors], []
    # A group without rows, such as padding, must not take a share of a value that it names.
    has_rows = [matrix.trace(0, 1, 2)[:, None, None] != 0 for matrix in matrices]
    for factor, matrix, (within, _), counts in zip(factors, matrices, layouts, has_rows):
        entries = jnp.where(within[None] < 0, counts, matrix[:, np.arange(factor.c)[:, None], within])
        places = (width + 1) * factor.columns[..., None] + np.arange(width + 1, dtype=np.int32)[None, None]
        tables.append(add_at(size * (width + 1), places, entries))
    whole = sum(tables)

    scale = jnp.where(free, lax.rsqrt(reduced.system.diagonal.reduced + reduced.damping), 0)
    covered = jnp.zeros(size, bool)
    patches = []
    for factor, matrix, (_, across), table, counts in zip(factors, matrices, layouts, tables, has_rows):
        columns, identity = factor.columns, jnp.eye(factor.c, dtype=dtype)
        matrix = jnp.where(across[None] < 0, matrix, take(whole, (width + 1) * columns[..., None] + abs(across)[None]))
        ridge = jnp.where(free, reduced.damping * scale**2 + 8 * jnp.finfo(dtype).eps, 1)
        scaled = matrix * outer(take(scale, columns)) + take(ridge, columns)[:, None] * identity[None]
        inverse = invert_small(scaled)
        inverse = where(jnp.isfinite(inverse[:, -1, -1]), (inverse + inverse.mT) / 2, identity[None])
        share = jnp.where(covered, 0, scale * lax.rsqrt(jnp.maximum(table[width :: width + 1], 1)))
        covered |= table[width :: width + 1] > 0
        patches.append((columns, jnp.where(counts, inverse * outer(take(share, columns)), 0)))

    return Partial(_apply_patches, patches)


def _apply_patches(patches: list[tuple[Array, Array]], r: Float[Array, "reduced"], onto: Array = 0) -> Array:
    """The preconditioned residual, added `onto` another vector."""
    total = jnp.zeros_like(r) + onto
    for columns, inverse in patches:
        products = inverse * take(r, columns)[:, None]
        # A CPU would hand a sum along so short an axis to a library, which takes eight times as long.
        total = total.at[columns].add(
            products.sum(2) if tuning().fuses_rows else sum(jnp.unstack(products, axis=2)), **IN_BOUNDS
        )
    return total


def _within_slots(factor: LinearizedFactor, width: int) -> tuple[Int[Array, "c width+1"], Int[Array, "c c"]]:
    """For each axis of a group, the axes of its slot, and then the place of every axis in that slot. Both pad by -1."""
    within, across = np.full((factor.c, width + 1), -1, np.int32), np.full((factor.c, factor.c), -1, np.int32)
    for _, axes in factor.spans():
        within[axes, : axes.stop - axes.start] = np.r_[axes]
        across[axes, axes] = np.r_[axes] - axes.start
    return within, across


class _State(NamedTuple):
    pair: Float[Array, "2 reduced"]  # x and its residual, which one kernel updates
    direction: Array  # zero once no step may follow
    size: Array  # residual^T M^-1 residual
    first_size: Array
    gain: Array  # x^T b, twice the decrease of the quadratic model so far
    best: Any  # the x with the smallest residual, and its size
    negatives: Any  # how many steps had negative curvature within the slack
    report: Report
    alive: Array  # a step may follow
    satisfied: Array  # none is needed


def conjugate_gradient(
    multiply: Operator,
    precondition: Operator,
    b: Float[Array, "reduced"],
    tolerance: Array,
    enough: Array = np.inf,
    least_gain: Array = 0.0,
    directions: Directions | None = None,
    slack: Float[Array, "reduced"] | None = None,
    limit: Array | None = None,
) -> tuple[Float[Array, "reduced"], Report]:
    """Runs until the residual has shrunk by `tolerance`, or a direction has negative curvature.

    Args:
        enough: Once x^T b exceeds this, also stop when the gain of an iteration, times their number, is less than
            `least_gain` of it (Nash and Sofer's rule).
        slack: For a matrix with a null space: the diagonal that bounds the negative curvature that is only noise.
        directions: Where to record the search directions.
        limit: The most iterations.
    """
    limit = min(4 * b.shape[0] + 20, 10_000) if limit is None else limit

    # Steps that are taken before the loop next tests its condition may as well improve a loose solution.
    least_share = tolerance**2 * jnp.where(least_gain > 0, 1e-4, 1).astype(b.dtype)

    def turn(state: _State) -> _State:
        """Chooses the next direction."""
        x, residual = state.pair
        z = collectives.average(precondition(residual))
        size, best = (residual * z).sum(), state.best
        first_size = jnp.where(state.report.iterations == 0, size, state.first_size)
        alive = state.alive & (size > least_share * first_size)
        if slack is not None:  # once only rounding is left in the residual, x runs off along the null space
            best = jnp.where(size < best[1], x, best[0]), jnp.fmin(size, best[1])
            alive &= ~((size > 1e4 * best[1]) & (best[1] < tolerance * first_size))
        direction = jnp.where(alive, z + size / state.size * state.direction, 0)
        satisfied = state.satisfied | (size <= tolerance**2 * first_size)
        return state._replace(
            direction=direction, size=size, first_size=first_size, best=best, alive=alive, satisfied=satisfied
        )

    def advance(state: _State) -> _State:
        """Goes to the minimum along it."""
        product = multiply(state.direction)
        curvature = (state.direction * product).sum()
        positive = curvature > (0 if slack is None else -(slack * state.direction**2).sum())
        length = jnp.where(positive, state.size / curvature, 0)
        pair = state.pair + length * jnp.stack([state.direction, -product])
        added, iterations = length * state.size, state.report.iterations + state.alive
        gain = state.gain + added
        stagnant = (gain > enough) & (iterations >= _FEWEST) & (iterations.astype(b.dtype) * added < least_gain * gain)
        directions = state.report.directions and state.report.directions.add(state.direction, product, curvature)
        never_negative = jnp.where(state.alive, positive, state.report.positive)
        report, negatives = Report(iterations, never_negative, directions, iterations < limit), state.negatives
        if slack is not None:
            negatives += state.alive & (curvature <= 0)
            report = report._replace(singular=negatives > _MOST_NEGATIVE)
        alive, satisfied = positive & report.finished & ~report.singular, state.satisfied | stagnant
        return state._replace(
            pair=pair, gain=gain, negatives=negatives, report=report, alive=alive, satisfied=satisfied
        )

    zero, nothing = jnp.zeros_like(b), jnp.zeros((), b.dtype)
    report = Report(np.int32(0), True, directions)
    best, negatives = (None, None) if slack is None else ((zero, nothing + np.inf), np.int32(0))
    start = _State(jnp.stack([zero, b]), zero, nothing + np.inf, nothing, nothing, best, negatives, report, True, False)
    # To turn last shows at once that the residual is small enough. To turn first takes fewer kernels.
    order, start = ([turn, advance], start) if tuning().few_launches else ([advance, turn], turn(start))
    phases = [jax.named_scope("pcg_step")(phase) for phase in order]
    end = loop_in_rounds(lambda state: state.alive & ~state.satisfied, phases, start, tuning().pcg_steps_per_test)
    return end.pair[0] if slack is None else end.best[0], end.report
