"""Finds records by their ids."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxba.arrays import Array
from jaxba.edges.io.files import FileError


def find(ids: Int[Array, "n"], wanted: Int[Array, "m"]) -> Int[Array, "m"]:
    """The place of each wanted id, or -1."""
    if not len(ids):
        return np.full(len(wanted), -1)
    if ids.min() >= 0 and ids.max() < 4 * len(wanted) + 2**16:
        table = np.full(ids.max() + 3, -1, np.int32)
        table[ids + 1] = np.arange(len(ids))
        return table.take(np.add(wanted, 1, dtype=np.int64), mode="clip")
    order = np.argsort(ids)
    places = order.take(np.searchsorted(ids, wanted, sorter=order), mode="clip")
    return np.where(ids[places] == wanted, places, -1)


def unique_ids(path: Path, given: Any, what: str) -> Int[Array, "n"]:
    ids = np.asarray(given, np.int64)
    repeated = find(ids, ids) != np.arange(len(ids))
    if repeated.any():
        raise FileError(path, f"{what} {ids[repeated][0]} is listed twice")
    return ids


def look_up(path: Path, ids: Int[Array, "n"], wanted: Any, who: str, what: str) -> Int[Array, "m"]:
    places = find(ids, np.asarray(wanted, np.int64))
    if (places < 0).any():
        raise FileError(path, f"{who} refers to {what} {wanted[np.argmin(places)]}, which the model does not have")
    return places
