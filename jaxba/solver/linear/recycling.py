"""Improves a preconditioner with the search directions of earlier PCG runs (Morales and Nocedal, 2000).

The reduced matrix changes little from step to step, and its slow modes are what those directions found. Each pair of a
direction and its product is one BFGS update, which keeps the preconditioner positive definite however stale it is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxba.arrays import Array
from jaxba.solver.backend.fusion import small_product, unfused
from jaxba.solver.backend.inverses import solve_unit_upper
from jaxba.solver.backend.tuning import tuning

_FEWEST_PAIRS = 8


class Directions(NamedTuple):
    """A ring of pairs (p, S p), scaled so that p^T S p = 1. Unused places hold zeros."""

    pairs: Float[Array, "pairs 2 reduced"]
    count: Int[Array, ""]

    @classmethod
    def empty(cls, size: int, rows: int, dtype: Any) -> "Directions | None":
        """As many pairs as cost less, in time and memory, than a pass over the rows. A few are not worth keeping."""
        count = min(tuning().recycled_pairs, 2 * rows // size)
        return cls(jnp.zeros((count, 2, size), dtype), jnp.int32(0)) if count >= _FEWEST_PAIRS else None

    def add(
        self, direction: Float[Array, "reduced"], product: Float[Array, "reduced"], curvature: Array
    ) -> "Directions":
        pair = jnp.where(curvature > 0, jnp.stack([direction, product]) * lax.rsqrt(curvature), 0)
        place = self.count % len(self.pairs)
        return Directions(lax.dynamic_update_index_in_dim(self.pairs, pair, place, 0), self.count + (curvature > 0))

    def improve(self, precondition: Callable[..., Array], free: Array) -> Callable[[Array], Array]:
        """The two-loop recursion of limited-memory BFGS, with each loop as a triangular solve.

        It turns M into (I - D^T Q) M (I - Q^T D) + D^T D, where Q holds the products and D the duals.
        """
        length = len(self.pairs)
        pairs = jnp.where(free[None, None], self.pairs[(self.count + np.arange(length)) % length], 0)
        directions, products = pairs[:, 0], pairs[:, 1]
        duals = solve_unit_upper(directions @ products.T, directions)

        def apply(r: Float[Array, "reduced"]) -> Float[Array, "reduced"]:
            weights = small_product(duals, r)
            z = precondition(r - small_product(weights, products))
            return z + small_product(weights - small_product(products, z), duals)

        if not tuning().few_launches:
            return apply
        # Multiplied out, it is M + D^T B + B^T D, which takes longer to prepare and half the kernels to apply.
        preconditioned = jax.vmap(precondition)(products)
        both = jnp.stack([duals, (preconditioned @ products.T @ duals + duals) / 2 - preconditioned])
        flat = unfused(both.ravel())  # which keeps each row's numbers together

        def apply_multiplied_out(r: Float[Array, "reduced"]) -> Float[Array, "reduced"]:
            rows = flat.reshape(2 * length, -1)
            return precondition(r, onto=jnp.roll(unfused(rows @ r), length) @ rows)

        return apply_multiplied_out
