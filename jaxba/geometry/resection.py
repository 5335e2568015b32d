"""A camera's pose from points that it sees, if many of the matches are wrong. This runs on the host, in NumPy."""

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array
from jaxba.geometry import se3, so3
from jaxba.geometry.similarity import best_rotation

# With half of the matches wrong, 32 of these triples are right, and their zooms are about 1% apart.
_TRIPLES = 256
_MOST_MATCHES = 200
_LARGEST_ZOOM = 1.25
_NODES = np.arange(-2.0, 3.0)


def three_point_poses(rays: Float[Array, "n 3 3"], points: Float[Array, "n 3 3"]) -> Float[Array, "n 4 3 4"]:
    """The poses that put three points on three unit rays, by Grunert's quartic. Some are spurious, or NaN.

    The points lie at distances d (1, u, v). The law of cosines gives d and u in terms of v, and a quartic for v.
    """
    cosines = (np.roll(rays, 1, 1) * np.roll(rays, 2, 1)).sum(2).T[..., None]
    a, b, c = ((np.roll(points, 1, 1) - np.roll(points, 2, 1)) ** 2).sum(2).T[..., None]

    def terms(v: Array) -> tuple[Array, Array, Array]:
        """1 / d^2, and the numerator and denominator of u."""
        inverse = (1 + v**2 - 2 * v * cosines[1]) / b
        return inverse, v**2 - 1 - (a - c) * inverse, 2 * (v * cosines[0] - cosines[2])

    inverse, top, bottom = terms(_NODES)
    values = top**2 - 2 * cosines[2] * top * bottom + (1 - c * inverse) * bottom**2
    quartics = values @ np.linalg.inv(np.vander(_NODES)).T
    companions = np.tile(np.eye(4, k=-1), (len(rays), 1, 1))
    companions[:, 0] = np.nan_to_num(-quartics[:, 1:] / quartics[:, :1], posinf=0, neginf=0)
    v = np.linalg.eigvals(companions).real  # noise can turn a double root into a complex pair
    inverse, top, bottom = terms(v)
    seen = (np.stack([np.ones_like(v), top / bottom, v], 2) / np.sqrt(inverse)[..., None])[..., None] * rays[:, None]
    middles = seen.mean(2), points.mean(1)[:, None]
    spread = (seen - middles[0][:, :, None]).mT @ (points - middles[1])[:, None]
    rotations = best_rotation(np.nan_to_num(spread, posinf=0, neginf=0))
    return se3.from_parts(rotations, middles[0] - so3.apply(rotations, middles[1]))


def resect(
    rays: Float[Array, "n 3"], points: Float[Array, "n 3"], tolerance: float, may_zoom: bool
) -> tuple[Float[Array, "3 4"], float]:
    """The pose that brings the most points within an angle of their rays, by RANSAC on at least four matches.

    If it `may_zoom`, it also finds the factor by which the focal length behind the rays is to grow.
    """
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(rays))[:_MOST_MATCHES]
    zooms = _LARGEST_ZOOM ** (np.linspace(-1, 1, _TRIPLES) * may_zoom)
    rays, points = rays[chosen] * (zooms[:, None, None] ** np.array([0, 0, 1])), np.float64(points[chosen])
    rays /= np.linalg.norm(rays, axis=2, keepdims=True)
    triples = rng.random(rays.shape[:2]).argpartition(3, 1)[:, :3]
    with np.errstate(all="ignore"):
        poses = three_point_poses(np.take_along_axis(rays, triples[..., None], 1), points[triples])
        seen = poses[..., :3] @ points.T + poses[..., 3:]
        chords = 2 - 2 * (seen * rays.mT[:, None]).sum(2) / np.sqrt((seen**2).sum(2))
    costs = np.fmin(chords, tolerance**2).sum(2)
    triple, root = np.unravel_index(costs.argmin(), costs.shape)
    return poses[triple, root], float(zooms[triple])
