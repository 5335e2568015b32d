"""The cost of a problem at given values."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxba.arrays import Array, Values, pytree, safe_sqrt
from jaxba.solver.backend import tile_sums
from jaxba.solver.devices import collectives
from jaxba.solver.factors.tiles import TiledFactor, TiledProblem
from jaxba.solver.rows import Row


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


def evaluate(problem: TiledProblem, values: Values) -> Evaluation:
    totals = jnp.zeros(4, next(iter(values.values())).dtype)
    row_costs, rows_behind = [], []
    for factor in problem.factors:
        function = functools.partial(_row_cost, factor)
        cost, squared, behind = factor.map(function, factor.gather(values), differentiable=problem.differentiable)
        sums = jnp.stack(tile_sums([cost, squared, behind, factor.valid.astype(cost.dtype)])).sum(1)
        totals += jnp.where(np.arange(4) == 0, sums, 0) if factor.prior else sums
        row_costs.append(cost)
        rows_behind.append(behind > 0)
    totals = collectives.total(totals)
    rms_error = safe_sqrt(totals[1] / jnp.maximum(totals[3], 1))
    return Evaluation(totals[0], rms_error, totals[2], totals[3], tuple(row_costs), tuple(rows_behind))
