"""Cuts a scene's covisibility graph into overlapping regions of about equally many observations."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxba.arrays import Array

# Neighbours add about this share of a region's observations to it.
_OVERLAP = 0.25
_FEWEST_NEIGHBOURS = 3
_MOST_SAMPLED = 2_000_000


def _covisibility(images: Int[Array, "rows"], points: Int[Array, "rows"], count: int) -> Any:
    """Each track joins its images in a random order. All pairs would take the square of its length."""
    from scipy import sparse  # which takes a quarter of a second to import

    sampled = points % (len(points) // _MOST_SAMPLED + 1) == 0
    images, points = images[sampled], points[sampled]
    order = np.argsort(points + np.random.default_rng(0).random(len(points)))
    images, linked = images[order], np.diff(points[order]) == 0
    graph = sparse.csr_array((np.ones(linked.sum()), (images[:-1][linked], images[1:][linked])), (count, count))
    return graph + graph.T


def _spectral_order(graph: Any) -> Int[Array, "n"]:
    """Along the slowest mode of a random walk, so that any cut of the order crosses few edges."""
    from scipy.sparse import csgraph, diags_array, linalg

    parts, labels = csgraph.connected_components(graph)
    largest = np.flatnonzero(labels == np.bincount(labels).argmax())
    mode = np.zeros(len(labels))
    if len(largest) > 2:
        graph = graph[largest][:, largest] if parts > 1 else graph
        scale = diags_array(graph.sum(1) ** -0.5)
        start = np.random.default_rng(0).normal(size=len(largest))
        mode[largest] = scale @ linalg.eigsh(scale @ graph @ scale, 2, which="LA", v0=start, tol=1e-7)[1][:, 0]
    return np.lexsort((mode, labels))


def _bisect(graph: Any, sizes: Int[Array, "images"], members: Int[Array, "n"], count: int) -> list[Array]:
    if count == 1:
        return [members]
    members, first = members[_spectral_order(graph[members][:, members])], count // 2
    cut = np.searchsorted(np.cumsum(sizes[members]), sizes[members].sum() * first / count)
    cut = np.clip(cut, first, len(members) - (count - first))
    return _bisect(graph, sizes, members[:cut], first) + _bisect(graph, sizes, members[cut:], count - first)


def partition(
    images: Int[Array, "rows"], points: Int[Array, "rows"], image_count: int, regions: int
) -> tuple[Bool[Array, "regions images"], Bool[Array, "regions images"]]:
    """Each region's own images, and those with its best-connected neighbours. Unobserved images are in none."""
    sizes = np.bincount(images, minlength=image_count)
    observed = np.flatnonzero(sizes)
    if not 1 <= regions <= len(observed):
        raise ValueError(f"regions must be from 1 to the {len(observed)} observed images, got {regions}")
    graph = _covisibility(images, points, image_count)
    own = np.array([np.isin(np.arange(image_count), x) for x in _bisect(graph, sizes, observed, regions)])
    grown = own.copy()
    for members in grown:
        ties = np.where(members, 0, graph @ members.astype(float)) / np.maximum(sizes, 1)
        order = np.argsort(-ties, kind="stable")[: np.count_nonzero(ties)]
        count = np.searchsorted(np.cumsum(sizes[order]), _OVERLAP * sizes[members].sum())
        members[order[: max(count, _FEWEST_NEIGHBOURS)]] = True
    return own, grown
