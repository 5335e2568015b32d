"""One factor at the point of linearisation: what the linear solvers can ask of it.

`recomputed.py` answers for narrow factors, and `stored.py` for wide ones.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
from jax.tree_util import Partial
from jaxtyping import Float, Int

from jaxba.arrays import Array, PerAxis, Values, pytree, static, take
from jaxba.solver.backend.fusion import together, unfused
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.factors.layout import RowIndex
from jaxba.solver.factors.row_model import RowModel, step_ranges
from jaxba.solver.factors.scalarize import Columns, shared
from jaxba.solver.factors.tiles import TiledFactor, TiledProblem, tile_columns
from jaxba.solver.manifolds import DepthDamping
from jaxba.solver.problem import Variable
from jaxba.solver.programs.traces import traced_once
from jaxba.solver.rows import Row


class Terms(NamedTuple):
    """What is to be added up in the reduced vector: k numbers for each of these places."""

    places: Int[Array, "n c"]
    values: Float[Array, "n k*c"]


# What a pass over the rows adds up: for the reduced unknowns, and some numbers for each eliminated value.
Sums = tuple[Terms, PerAxis]


class PerGroup(NamedTuple):
    """An argument that each row takes from its group's places in a reduced vector."""

    vector: Float[Array, "reduced"]


class PerValue(NamedTuple):
    """An argument that each row takes from its eliminated value."""

    columns: PerAxis
    shape: tuple[int, ...]


class PerSlot(NamedTuple):
    """An argument with a value for each slot of a row."""

    values: Values


def per_value(columns: PerAxis, *shape: int) -> PerValue | None:
    # Without `together`, XLA would recompute a column for every row that reads it. A GPU stores them as one table.
    return PerValue(columns if tuning().fuses_rows else together(columns), shape) if columns else None


def lower_triangle(size: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(size) for j in range(i + 1)]


@functools.partial(traced_once, static_argnums=(0, 1, 2))
def _on_row(model: Any, method: Any, kind: Any, row: Row, values: list[Array], damping: Any, *arguments: Any) -> Any:
    """Nothing here depends on the problem's size, so one trace serves every pass and every problem of this kind."""
    residual, depth, slots, sideways_column = kind
    variables = [Variable(x[None], manifold, None, *rest) for x, (manifold, *rest) in zip(values, slots)]
    return method(model(residual, depth, variables, values, row, damping, sideways_column), *arguments)


@pytree
class LinearizedFactor:
    """A group has c reduced unknowns, and a row e eliminated ones. Its Hessian is [[A, W], [W^T, C]]."""

    factor: TiledFactor
    variables: list[Variable]  # per slot
    values: list[Columns]
    curvature: Float[Array, ""] | None  # see `RowModel`
    depth_damping: DepthDamping | None
    sideways_column: int = static()
    differentiable: bool = static()
    number: int = static()  # among the problem's factors

    @classmethod
    def at(
        cls,
        problem: TiledProblem,
        number: int,
        values: Values,
        curvature: Array | None,
        depth_damping: DepthDamping | None,
    ) -> Self:
        factor = problem.factors[number]
        variables = [problem.variables[name] for name in factor.names]
        anchors = next((variable.anchors for variable in variables if variable.anchors and factor.depth), None)
        sideways = []
        for name, variable, axes in zip(factor.names, variables, step_ranges(variables)):
            if anchors and name == anchors.variable and anchors.sideways_axis in variable.free_axes:
                sideways.append(axes.start + variable.free_axes.index(anchors.sideways_axis))
        depth_damping, column = (depth_damping, sideways[0]) if sideways else (None, 0)
        read = factor.gather(values)
        return cls(factor, variables, read, curvature, depth_damping, column, problem.differentiable, number)

    @property
    def columns(self) -> Int[Array, "groups c"]:
        return self.factor.columns

    @property
    def c(self) -> int:
        return self.columns.shape[1]

    @property
    def e(self) -> int:
        return sum(variable.width for variable in self.variables if variable.eliminate)

    @property
    def row_index(self) -> RowIndex:
        assert self.factor.row_index
        return self.factor.row_index

    def spans(self) -> list[tuple[str, slice]]:
        """The variable of each slot that is not eliminated, and its range along c."""
        slots = zip(self.factor.names, self.variables, step_ranges(self.variables))
        return [(name, axes) for name, variable, axes in slots if not variable.eliminate]

    def for_rows(self, model: type[RowModel], method: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        """`method(row's model, *arguments)`, as the function and the arguments that `TiledFactor.map` takes."""

        def spread(x: Any) -> Any:
            if isinstance(x, PerValue):
                return Columns(self.row_index.take(x.columns), x.shape) if self.e else None
            if isinstance(x, Partial):
                return Partial(x.func, *map(spread, x.args))
            if isinstance(x, Columns):
                return x
            if isinstance(x, PerGroup):
                return tile_columns(take(x.vector, self.factor.to_tiles(self.columns)))
            return self.factor.gather(x.values) if isinstance(x, PerSlot) else jax.tree.map(shared, x)

        slots = tuple((variable.manifold, variable.eliminate, variable.axes) for variable in self.variables)
        kind = self.factor.residual, self.factor.depth, slots, self.sideways_column
        spread_out = tuple(map(spread, (self.depth_damping, *arguments)))
        if self.factor.is_chunk and not tuning().fuses_rows:  # a kernel that gathers is not vectorised
            spread_out = unfused(spread_out)
        return functools.partial(_on_row, model, method, kind), self.values, *spread_out

    def sum(self, method: Callable[..., Array], *arguments: Any, eliminated: int) -> Sums:
        """Sums what a method of `RowModel` gives. The last `eliminated` numbers are summed by that value."""
        raise NotImplementedError

    def first_terms(self, axes: Partial | None, eliminated: int) -> tuple[Self, Sums]:
        """The sums of `RowModel.first_terms`, and the factor made ready for the methods below."""
        raise NotImplementedError

    def hessian_times(self, x: Float[Array, "reduced"] | None, y: PerValue | None) -> Terms:
        """A x + W y, in which None stands for zeros."""
        raise NotImplementedError

    def coupling_times(self, x: Float[Array, "reduced"]) -> PerAxis:
        """W^T x."""
        raise NotImplementedError

    def reduced_blocks(self, root: PerValue | None) -> Float[Array, "groups c c"]:
        """Each group's Gauss-Newton A, less each row's own share of the Schur complement if `root` is given."""
        raise NotImplementedError

    def coupling(self, root: PerValue | None, axis: int) -> Float[Array, "..."]:
        """Each row's `RowModel.coupling`: `[tiles, rows]`, with its c e numbers inserted at `axis`."""
        raise NotImplementedError
