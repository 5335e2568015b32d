"""The cost of a problem at given values."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from jaxba.arrays import Array, Values, pad_rows, pytree, safe_sqrt
from jaxba.solver.backend.fusion import tile_sums, together, unfused
from jaxba.solver.backend.packing import sums
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.devices import collectives
from jaxba.solver.factors.scalarize import Columns
from jaxba.solver.factors.tiles import TiledFactor, TiledProblem
from jaxba.solver.rows import Row

Rows = tuple[Float[Array, "tiles rows"], Bool[Array, "tiles rows"]]


@pytree
class Evaluation:
    """Totals over all rows, and what each factor's rows need for comparing one state with another."""

    cost: Float[Array, ""]
    rms_error: Float[Array, ""]  # of the residuals' lengths, with no weights or loss
    behind: Float[Array, ""]
    rows: Float[Array, ""]
    row_costs: tuple[Float[Array, "tiles rows"], ...]
    rows_behind: tuple[Bool[Array, "tiles rows"], ...]


def _row_cost(factor: TiledFactor, row: Row, values: list[Array]) -> Float[Array, "3"]:
    residual = row.call(factor.residual, values)
    behind = factor.depth is not None and row.call(factor.depth, values)[0] <= 0
    cost = row.cost(residual @ row.inform(residual))
    return jnp.stack([cost, residual @ residual, jnp.asarray(behind, residual.dtype)])


class Change(NamedTuple):
    decrease: Float[Array, ""]  # of the cost, in which a row that has passed behind its camera claims no gain
    crossings: Float[Array, ""]  # how many such rows read an eliminated value


def crossed(before: Evaluation, after: Evaluation) -> list[Bool[Array, "tiles rows"]]:
    return [now & ~then for now, then in zip(after.rows_behind, before.rows_behind)]


def evaluate(problem: TiledProblem, values: Values) -> Evaluation:
    return compare(problem, values, None)[0]


def _measure(
    factor: TiledFactor, values: list[Columns], before: Rows | None, differentiable: bool
) -> tuple[Array, Rows]:
    """The six totals of `compare`, and each row's cost and whether it is behind its camera."""
    cost, squared, behind = factor.map(functools.partial(_row_cost, factor), values, differentiable=differentiable)
    is_behind = behind > 0
    if before and tuning().fuses_rows:  # or else they would be computed once to be kept and once to be summed
        cost, squared, is_behind = together([cost, squared, is_behind])
    columns = [cost, squared, is_behind.astype(cost.dtype), factor.valid.astype(cost.dtype)]
    if before:
        gain, crossing = before[0] - cost, is_behind & ~before[1]
        columns += [jnp.where(crossing, jnp.minimum(gain, 0), gain), crossing.astype(cost.dtype)]
    return pad_rows(sums(tile_sums(columns)), 6 - len(columns)), (cost, is_behind)


def _measure_padded(factor: TiledFactor, values: Values, before: Rows | None, dtype: Any) -> tuple[Array, Rows]:
    """The same, as far as the last chunk that holds rows."""

    def add(number: Array, carry: tuple[Array, Rows]) -> tuple[Array, Rows]:
        chunk, earlier = factor.chunk_at(number), jax.tree.map(lambda x: factor.cut(x, number), before)
        totals, rows = _measure(chunk, unfused(chunk.gather(values)), earlier, False)
        store = functools.partial(lax.dynamic_update_slice_in_dim, start_index=factor.start(number), axis=0)
        return carry[0] + totals, jax.tree.map(store, carry[1], rows)

    rows = jnp.zeros(factor.valid.shape, dtype), jnp.zeros_like(factor.valid)
    return factor.over_chunks(add, (jnp.zeros(6, dtype), rows))


def compare(problem: TiledProblem, values: Values, before: Evaluation | None) -> tuple[Evaluation, Change]:
    """The evaluation, and in the same pass its change since `before`. Summed row by row, that has less rounding."""
    totals, row_costs, rows_behind = jnp.zeros(6, next(iter(values.values())).dtype), [], []
    for number, factor in enumerate(problem.factors):
        earlier = (before.row_costs[number], before.rows_behind[number]) if before else None
        if factor.chunks is None or problem.differentiable:
            found, measured = _measure(factor, factor.gather(values), earlier, problem.differentiable)
        else:
            found, measured = _measure_padded(factor, values, earlier, totals.dtype)
        row_costs.append(measured[0])
        rows_behind.append(measured[1])
        totals += jnp.where(np.array([True, *[not factor.prior] * 3, True, bool(factor.row_index)]), found, 0)
    cost, squared, behind, rows, *change = jnp.unstack(collectives.total(totals))
    rms_error = safe_sqrt(squared / jnp.maximum(rows, 1))
    return Evaluation(cost, rms_error, behind, rows, tuple(row_costs), tuple(rows_behind)), Change(*change)
