"""Rotations as 3x3 matrices. Functions take any leading axes, and NumPy input stays NumPy."""

import math

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, namespace, repeat

_GENERATORS = np.cross(np.eye(3)[None], np.eye(3)[:, None])


def multiply(a: Float[Array, "... i j"], b: Float[Array, "... j k"]) -> Float[Array, "... i k"]:
    """The matrix product, by multiply and add: exact on every device, and fast for tiny matrices."""
    return sum(a[..., :, j, None] * b[..., None, j, :] for j in range(a.shape[-1]))


def apply(rotation: Float[Array, "... 3 3"], vector: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
    """Rotates vectors."""
    return multiply(rotation, vector[..., None])[..., 0]


def inverse(rotation: Float[Array, "... 3 3"]) -> Float[Array, "... 3 3"]:
    """The opposite rotation."""
    return rotation.mT


def hat(vector: Float[Array, "... 3"]) -> Float[Array, "... 3 3"]:
    """The matrix of the cross product with `vector`."""
    generators = _GENERATORS.astype(vector.dtype)
    return sum(vector[..., k, None, None] * generators[k][(None,) * (vector.ndim - 1)] for k in range(3))


def identity(like: Float[Array, "... 3 3"]) -> Float[Array, "... 3 3"]:
    """The identity, shaped to broadcast against `like`."""
    return np.eye(3, dtype=like.dtype)[(None,) * (like.ndim - 2)]


def _from_quaternion_parts(w: Float[Array, "... 1"], vector: Float[Array, "... 3"]) -> Float[Array, "... 3 3"]:
    outer = vector[..., :, None] * vector[..., None, :]
    squared = sum(vector[..., k, None, None] ** 2 for k in range(3))
    turn = w[..., None] * hat(vector) + outer - squared * identity(outer)
    return identity(outer) + 2 / (w[..., None] ** 2 + squared) * turn


def from_quaternion(quaternion: Float[Array, "... 4"]) -> Float[Array, "... 3 3"]:
    """The rotation of a quaternion (w, x, y, z), which need not have unit length."""
    return _from_quaternion_parts(quaternion[..., :1], quaternion[..., 1:])


def to_quaternion(rotation: Float[Array, "... 3 3"]) -> Float[Array, "... 4"]:
    """The unit quaternion (w, x, y, z) with w >= 0."""
    xp = namespace(rotation)
    (a, b, c), (d, e, f), (g, h, i) = ([rotation[..., r, k] for k in range(3)] for r in range(3))
    # Row k of 4 q q^T is q times 4 q[k]; the row with the largest diagonal entry loses no digits.
    rows = [
        [1 + a + e + i, h - f, c - g, d - b],
        [h - f, 1 + a - e - i, b + d, c + g],
        [c - g, b + d, 1 - a + e - i, f + h],
        [d - b, c + g, f + h, 1 - a - e + i],
    ]
    best, largest = xp.stack(rows[0], -1), rows[0][0]
    for k in range(1, 4):
        best = xp.where((rows[k][k] > largest)[..., None], xp.stack(rows[k], -1), best)
        largest = xp.maximum(largest, rows[k][k])
    return xp.where(best[..., :1] < 0, -best, best) / xp.sqrt((best * best).sum(-1, keepdims=True))


def series_limit(x: Array) -> float:
    """The squared angle below which four Taylor terms beat a closed form, second derivatives included."""
    return 1e-3 if x.dtype.itemsize == 8 else 5e-2


def series(x: Array, coefficients: list[float]) -> Array:
    """The polynomial with these coefficients, lowest power first, of each entry."""
    return coefficients[0] + x * series(x, coefficients[1:]) if coefficients[1:] else coefficients[0]


def exp(vector: Float[Array, "... 3"]) -> Float[Array, "... 3 3"]:
    """The rotation about `vector` by its length in radians."""
    xp = namespace(vector)
    squared = (vector * vector).sum(-1, keepdims=True) / 4
    small = squared < series_limit(vector)
    half = xp.sqrt(xp.where(small, 1, squared))
    cosine = series(squared, [(-1) ** k / math.factorial(2 * k) for k in range(5)])
    sinc = series(squared, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
    w = xp.where(small, cosine, xp.cos(half))
    return _from_quaternion_parts(w, xp.where(small, sinc, xp.sin(half) / half) * vector / 2)


def log(rotation: Float[Array, "... 3 3"]) -> Float[Array, "... 3"]:
    """The rotation vector, of length at most pi."""
    xp = namespace(rotation)
    quaternion = to_quaternion(rotation)
    w, vector = quaternion[..., :1], quaternion[..., 1:]
    squared = (vector * vector).sum(-1, keepdims=True)
    small = squared < series_limit(rotation)
    sine = xp.sqrt(xp.where(small, 1, squared))
    arcsine_ratio = series(squared, [1, 1 / 6, 3 / 40, 5 / 112, 35 / 1152, 63 / 2816])
    return 2 * xp.where(small, arcsine_ratio, xp.arctan2(sine, w) / sine) * vector


def project(matrix: Float[Array, "... 3 3"]) -> Float[Array, "... 3 3"]:
    """The rotation nearest to a matrix that is within about 10% of one.

    Newton-Schulz steps have a derivative at an exact rotation, where the SVD has none.
    """
    return repeat(4, lambda m: 1.5 * m - 0.5 * multiply(m, multiply(m.mT, m)), matrix)


def is_near_rotation(matrix: Float[Array, "... 3 3"]) -> Array:
    """Whether `project` applies: false for reflections, scaled or sheared matrices and NaN."""
    xp = namespace(matrix)
    error = abs(multiply(matrix.mT, matrix) - identity(matrix)).max((-2, -1))
    return (error < 0.1) & ((xp.cross(matrix[..., 0], matrix[..., 1]) * matrix[..., 2]).sum(-1) > 0)
