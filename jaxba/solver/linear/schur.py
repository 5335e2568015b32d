"""Eliminates one variable from a damped system, and solves it for any right-hand side.

With the Hessian [[A, W], [W^T, C]] and block-diagonal C, the reduced matrix is S = A - W C^-1 W^T.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxba.arrays import Array, add_at, dot, pytree, take
from jaxba.solver.backend.fusion import together, unfused
from jaxba.solver.devices import collectives
from jaxba.solver.factors.linearize import System
from jaxba.solver.factors.linearized import PerValue, per_value
from jaxba.solver.factors.vectors import Vector
from jaxba.solver.programs.traces import traced_once


@pytree
class Reduced:
    """S as an operator. Each block of C is held as C^-1 = U^T diag(inverse_pivots) U, with unit lower triangular U."""

    system: System
    damping: Float[Array, "reduced"]  # added to the diagonal of A
    unit: dict[tuple[int, int], Float[Array, "n"]]  # below the diagonal
    inverse_pivots: list[Float[Array, "n"]]
    has_negative_curvature: Bool[Array, ""]  # clearly so, in some block of C

    @property
    def size(self) -> int:
        return self.damping.shape[0]

    def solve_eliminated(self, b: list[Float[Array, "n"]]) -> list[Float[Array, "n"]]:
        """C^-1 b."""
        y = [x * inverse for x, inverse in zip(_times_unit(self.unit, b), self.inverse_pivots)]
        return [y[i] + sum(self.unit[j, i] * y[j] for j in range(i + 1, len(y))) for i in range(len(y))]

    def roots(self) -> list[Float[Array, "n"]]:
        """The entries, row by row, of R with C^-1 = R^T R, in the variable's own steps."""
        entries, width = [], len(self.inverse_pivots)
        for i, inverse in enumerate(self.inverse_pivots):
            unit = [self.unit.get((i, j), int(i == j)) for j in range(width)]
            entries += self.system.from_axes([jnp.sqrt(inverse) * x for x in unit])
        return entries

    def row_roots(self) -> PerValue | None:
        """`roots` for each row."""
        return per_value(self.roots(), *[len(self.inverse_pivots)] * 2)

    @traced_once
    def to_eliminated(self, x: Float[Array, "reduced"]) -> list[Float[Array, "n"]]:
        """C^-1 W^T x."""
        sums = [jnp.zeros_like(inverse) for inverse in self.inverse_pivots]
        for factor in self.system.coupling_factors:
            sums = [total + term for total, term in zip(sums, factor.coupling_times(x))]
        return self.solve_eliminated(self.system.along_axes(sums))

    def to_reduced(self, x: Float[Array, "reduced"] | None, y: list[Float[Array, "n"]]) -> Float[Array, "reduced"]:
        """A x + W y, without the damping, and zero for held unknowns."""
        total, steps = jnp.zeros_like(self.damping), per_value(self.system.from_axes(y), len(y))
        for factor in self.system.coupling_factors if x is None else self.system.reduced_factors:
            places, terms = factor.hessian_times(x, steps)
            total += add_at(self.size, places, jnp.where(take(self.system.free.reduced, places), terms, 0))
        return collectives.total(total)

    def multiply(self, x: Float[Array, "reduced"]) -> Float[Array, "reduced"]:
        """S x, with the identity in place of held unknowns."""
        free = self.system.free.reduced
        moving = unfused(jnp.where(free, x, 0))
        return self.to_reduced(moving, [-y for y in self.to_eliminated(moving)]) + jnp.where(free, self.damping * x, x)

    def solve(self, b: Vector, solve_reduced: Callable[[Array, Array], tuple[Array, Any]]) -> tuple[Vector, Any]:
        """Solves the whole system, given `solve_reduced(right-hand side, b^T C^-1 b)` for S."""
        partial = self.solve_eliminated(b.eliminated)
        right = jnp.where(self.system.free.reduced, b.reduced - self.to_reduced(None, partial), 0)
        x, report = solve_reduced(right, collectives.total(jnp.sum(dot(partial, b.eliminated))))
        x = collectives.average(x)
        return Vector(x, [p - c for p, c in zip(partial, self.to_eliminated(x))]), report


def _times_unit(unit: dict[tuple[int, int], Array], b: list[Array]) -> list[Array]:
    return [b[i] + sum(unit[i, j] * b[j] for j in range(i)) for i in range(len(b))]


def eliminate(system: System, damping: Vector, freeze: bool = False) -> Reduced:
    """Adds `damping` to the diagonal and inverts C. An axis with no positive curvature is held still.

    An axis that would pass its limit is stiffened, or with `freeze` held still too.
    """
    eps = jnp.finfo(damping.reduced.dtype).eps
    width = len(damping.eliminated)
    diagonal = system.diagonal.eliminated
    rest = {(i, j): entry + damping.eliminated[i] * (i == j) for (i, j), entry in system.eliminated.items()}
    unit: dict[tuple[int, int], Array] = {(i, j): jnp.zeros_like(diagonal[0]) for i, j in rest if i > j}
    inverse_pivots, negative = [], jnp.array(False)
    for k in range(width):
        pivot = rest[k, k]
        negative |= (system.free.eliminated[k] & (pivot < -1e-4 * sum(diagonal))).any()
        usable = system.free.eliminated[k]
        if system.limit is not None and k == width - 1:
            # The step along this axis is push / pivot. Raising the pivot keeps it within the limit, and a floor under
            # the pivot keeps rounding alone from causing one.
            push = -_times_unit(unit, system.gradient.eliminated)[k]
            # The pivot over the other axes' diagonal is a point's squared parallax. Below 1e-15 it stops moving
            # outwards: it has nothing more to gain there, and rounding would hide the way back.
            usable &= (push <= 0) | (pivot >= 1e-15 * sum(diagonal[:k]))
            floor = (1e-9 if freeze else 1e-2 * eps) * sum(diagonal[:k])
            least = jnp.maximum(floor, push / jnp.maximum(system.limit, eps))
            usable, pivot = (usable & (pivot > least), pivot) if freeze else (usable, jnp.maximum(pivot + floor, least))
        usable &= pivot > 4 * eps * diagonal[k]
        inverse_pivots.append(jnp.where(usable, 1 / jnp.where(usable, pivot, 1), 0))
        for i in range(k + 1, width):
            ratio = rest[i, k] * inverse_pivots[k]
            for j in range(k + 1, i + 1):
                rest[i, j] -= ratio * rest[j, k]
            for j in range(k + 1):
                unit[i, j] -= ratio * unit.get((k, j), 1)
    stored = together([*inverse_pivots, *unit.values()])
    unit = dict(zip(unit, stored[width:]))
    return Reduced(system, damping.reduced, unit, stored[:width], collectives.anywhere(negative))
