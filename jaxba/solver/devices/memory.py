"""Refuses a solve that cannot fit, before it allocates, and makes room for one that can."""

import ctypes
import mmap
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import jax
import numpy as np
import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# With arguments of fewer bytes than this, nothing is checked, since asking the compiler takes 20 ms or more.
_LARGE = 2**25
_FEWEST_PARKED = 2**17  # entries
# The devices of each program that has been asked about, and the bytes that it needs on each.
_NEEDS: WeakKeyDictionary[Any, tuple[list[Any], int]] = WeakKeyDictionary()


def release_freed() -> None:
    """Returns freed memory to the system. glibc would keep what the compiler's threads used, which is over 500 MB."""
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def parked[T](tree: T, file: BinaryIO) -> Callable[[], T]:
    """Appends a tree's large host arrays to a file, and returns what maps them back for as long as they are needed."""

    def park(x: Any) -> Callable[[], Any]:
        if np.size(x) < _FEWEST_PARKED:
            return lambda: x
        # JAX reads an aligned array where it lies.
        offset, shape, dtype = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR), x.shape, x.dtype
        file.write(np.ascontiguousarray(x).data)
        return lambda: np.asarray(np.memmap(file, dtype, "r", offset, shape))

    file.seek(0, os.SEEK_END)
    loaders = jax.tree.map(park, tree)
    file.flush()
    return lambda: jax.tree.map(operator.call, loaders)


def _free_bytes(device: Any) -> float:
    if stats := device.memory_stats():
        return stats.get("bytes_limit", float("inf")) - stats.get("bytes_in_use", 0)
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(free, int(limit) - psutil.Process().memory_info().rss) if limit.isdigit() else free


def check_fits(compiled: Any, arguments: Any) -> None:
    """The figure is the compiler's own, for each of this process's devices."""
    if sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(arguments)) < _LARGE:
        return
    if compiled not in _NEEDS:
        devices, plan = jax.tree.leaves(compiled.output_shardings)[0].addressable_devices, compiled.memory_analysis()
        _NEEDS[compiled] = list(devices), plan.temp_size_in_bytes + plan.output_size_in_bytes if plan else 0
    devices, needed = _NEEDS[compiled]
    on_cpu = devices[0].platform == "cpu"
    if on_cpu:
        release_freed()
        needed *= len(devices)
    needed += sum(x.nbytes for x in jax.tree.leaves(arguments) if isinstance(x, np.ndarray))
    if needed > (free := min(map(_free_bytes, devices))):
        elsewhere = "" if on_cpu else "on the CPU (--device cpu), on more devices (--devices N, devices=N), or "
        raise MemoryError(
            f"the solve needs {needed / 1e9:.3g} GB on the {devices[0].device_kind}, and {free / 1e9:.3g} GB are free; "
            f"solve it {elsewhere}by regions (--regions N, jaxba.solve_by_regions)"
        )
