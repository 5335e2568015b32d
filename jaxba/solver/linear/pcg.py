"""Preconditioned conjugate gradient on the reduced system, which is never formed."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, add_at, all_finite, outer, take, where
from jaxba.solver.backend import invert_small, tuning
from jaxba.solver.devices import collectives
from jaxba.solver.factors.linearized import LinearizedFactor
from jaxba.solver.linear.recycling import Directions
from jaxba.solver.linear.schur import Reduced

Operator = Callable[[Array], Array]

# The rest of an LM iteration costs about as much as this many PCG steps, so stopping PCG sooner saves little.
_FEWEST = 10


class Report(NamedTuple):
    iterations: Int[Array, ""]
    positive: Bool[Array, ""]  # no direction of negative curvature was met
    directions: Directions | None = None
    finished: Bool[Array, ""] = np.True_  # it did not run into the limit on iterations


def block_preconditioner(reduced: Reduced) -> Partial:
    """Inverts S on each group's own unknowns, such as one image's pose and intrinsics together.

    Groups may overlap, as with shared intrinsics: each then uses the variable's whole diagonal block, and a share of
    its residual (additive Schwarz).
    """
    size, free, dtype = reduced.size, reduced.system.free.reduced, reduced.damping.dtype
    factors, roots = reduced.system.reduced_factors, reduced.row_roots()
    matrices = collectives.total([factor.reduced_blocks(roots) for factor in factors])
    diagonal_blocks: dict[str, Array] = {}  # row i holds the entries of S that lie within the value of unknown i
    for factor, matrix in zip(factors, matrices):
        for name, axes in _axes_by_variable(factor).items():
            blocks = add_at(size, factor.columns[:, axes], matrix[:, axes[:, :, None], axes[:, None]])
            diagonal_blocks[name] = diagonal_blocks.get(name, 0) + blocks

    scale = jnp.where(free, lax.rsqrt(reduced.system.diagonal.reduced + reduced.damping), 0)
    covered = jnp.zeros(size, bool)
    patches = []
    for factor, matrix in zip(factors, matrices):
        columns, identity = factor.columns, jnp.eye(factor.c, dtype=dtype)
        for name, axes in _axes_by_variable(factor).items():
            matrix = matrix.at[:, axes[:, :, None], axes[:, None]].set(take(diagonal_blocks[name], columns[:, axes]))
        ridge = jnp.where(free, reduced.damping * scale**2 + 8 * jnp.finfo(dtype).eps, 1)
        scaled = matrix * outer(take(scale, columns)) + take(ridge, columns)[:, None] * identity[None]
        inverse = invert_small(scaled)
        inverse = where(all_finite(inverse), (inverse + inverse.mT) / 2, identity[None])
        count = add_at(size, columns, jnp.ones(columns.shape, dtype))
        share = jnp.where(covered, 0, scale * lax.rsqrt(jnp.maximum(count, 1)))
        covered |= count > 0
        patches.append((columns, inverse * outer(take(share, columns))))

    return Partial(_apply_patches, patches)


def _apply_patches(patches: list[tuple[Array, Array]], r: Float[Array, "reduced"]) -> Float[Array, "reduced"]:
    terms = (add_at(len(r), columns, (inverse * take(r, columns)[:, None]).sum(2)) for columns, inverse in patches)
    return sum(terms, jnp.zeros_like(r))


def _axes_by_variable(factor: LinearizedFactor) -> dict[str, Int[Array, "slots width"]]:
    spans = [(name, np.r_[axes].astype(np.int32)) for name, axes in factor.spans() if axes.stop > axes.start]
    return {name: np.stack([axes for other, axes in spans if other == name]) for name, _ in spans}


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    size: Array  # residual^T M^-1 residual
    gain: Array  # x^T b, twice the decrease of the quadratic model so far
    best: tuple[Array, Array]  # the x with the smallest residual, and its size
    report: Report
    go_on: Array


def _repeated(step: Callable[[_State], _State], count: int) -> Callable[[_State], _State]:
    """Several steps at once. Those after the end change nothing."""

    def unless_done(_: Array, state: _State) -> _State:
        return jax.tree.map(lambda new, old: jnp.where(state.go_on, new, old), step(state), state)

    return step if count == 1 else lambda state: lax.fori_loop(0, count, unless_done, state)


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

    @jax.named_scope("pcg_step")
    def step(state: _State) -> _State:
        product = multiply(state.direction)
        curvature = (state.direction * product).sum()
        positive = curvature > (0 if slack is None else -(slack * state.direction**2).sum())
        length = jnp.where(positive, state.size / curvature, 0)
        x, residual = state.x + length * state.direction, state.residual - length * product
        z = collectives.average(precondition(residual))
        size, added, iterations = (residual * z).sum(), length * state.size, state.report.iterations + 1
        gain = state.gain + added
        stagnant = (gain > enough) & (iterations >= _FEWEST) & (iterations.astype(b.dtype) * added < least_gain * gain)
        best = state.best
        if slack is not None:  # once only rounding is left in the residual, x runs off along the null space
            best = jnp.where(size < best[1], x, best[0]), jnp.fmin(size, best[1])
            stagnant = (size > 1e4 * best[1]) & (best[1] < tolerance * initial_size)
        go_on = positive & ~stagnant & (size > tolerance**2 * initial_size) & (iterations < limit)
        directions = state.report.directions and state.report.directions.add(state.direction, product, curvature)
        direction = z + size / state.size * state.direction
        report = Report(iterations, positive, directions, iterations < limit)
        return _State(x, residual, direction, size, gain, best, report, go_on)

    zero, z = jnp.zeros_like(b), collectives.average(precondition(b))
    initial_size = (b * z).sum()
    report = Report(np.int32(0), True, directions)
    start = _State(zero, b, z, initial_size, jnp.zeros((), b.dtype), (zero, initial_size), report, initial_size > 0)
    end = lax.while_loop(lambda state: state.go_on, _repeated(step, tuning().pcg_steps_per_test), start)
    return end.x if slack is None else end.best[0], end.report
