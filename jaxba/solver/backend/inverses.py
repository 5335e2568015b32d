"""Inverts small matrices: without LAPACK's threads on a CPU, and without a loop of tiny kernels on a GPU."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxba.arrays import Array, namespace
from jaxba.solver.backend.fusion import unfused
from jaxba.solver.backend.tuning import tuning

_MOST_UNROLLED = 32


def invert_small(matrices: Float[Array, "batch n n"]) -> Float[Array, "batch n n"]:
    """Gauss-Jordan elimination in order. A matrix with a pivot that is not positive gives NaN."""
    if namespace(matrices) is np:
        return np.linalg.inv(matrices)

    def eliminate(k: Array, a: Array) -> Array:
        row, column = (lax.dynamic_index_in_dim(a, k, axis) for axis in (1, 2))
        pivot = lax.dynamic_index_in_dim(row, k, 2)
        in_row, in_column = (lax.broadcasted_iota(np.int32, a.shape, axis) == k for axis in (1, 2))
        row = jnp.where(in_column, 1, row) / jnp.where(pivot > 0, pivot, np.nan)
        return jnp.where(in_row, row, jnp.where(in_column, 0, a) - column * row)

    size = matrices.shape[1]
    return lax.fori_loop(0, size, eliminate, matrices, unroll=tuning().few_launches and size <= _MOST_UNROLLED)


def inverse_root(matrices: Float[Array, "batch n n"], by_library: bool = True) -> Float[Array, "batch n n"]:
    """L^-1, with L L^T the matrix. It holds NaN if that is not positive definite. The library reads lower triangles."""
    batch, n, _ = matrices.shape
    identity = jnp.broadcast_to(jnp.eye(n, dtype=matrices.dtype), matrices.shape)

    def eliminate(k: Array, a: Array) -> Array:
        row, rows = lax.dynamic_index_in_dim(a, k, 1), lax.broadcasted_iota(np.int32, a.shape, 1)
        pivot = lax.dynamic_index_in_dim(row, k, 2)
        row = unfused(row / jnp.sqrt(jnp.where(pivot > 0, pivot, np.nan)))
        return jnp.where(rows == k, row, jnp.where(rows > k, a - row[..., :n].mT * row, a))

    if not by_library:
        return lax.fori_loop(np.int32(0), np.int32(n), eliminate, jnp.concatenate([matrices, identity], 2))[..., n:]
    if n <= tuning().serial_lapack_size:
        root = lax.linalg.cholesky(matrices, symmetrize_input=False)
        return lax.linalg.triangular_solve(root, identity, left_side=True, lower=True)
    half = n // 2  # which LAPACK factors without threads
    first = inverse_root(matrices[:, :half, :half])
    below = matrices[:, half:, :half] @ first.mT
    second = inverse_root(matrices[:, half:, half:] - below @ below.mT)
    return jnp.block([[first, jnp.zeros((batch, half, n - half), matrices.dtype)], [-second @ below @ first, second]])


def solve_unit_upper(upper: Float[Array, "n n"], b: Float[Array, "n m"]) -> Float[Array, "n m"]:
    """Solves with ones on the diagonal, zeros below it, and the entries of `upper` above it."""
    if len(upper) <= tuning().serial_lapack_size:
        return lax.linalg.triangular_solve(upper, b, left_side=True, unit_diagonal=True)
    return invert_small((jnp.triu(upper, 1) + jnp.eye(len(upper), dtype=b.dtype))[None])[0] @ b
