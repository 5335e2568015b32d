"""Refuses a solve that cannot fit, before it allocates, and makes room for one that can."""

import ctypes
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# With arguments of fewer bytes than this, nothing is checked, since asking the compiler takes 20 ms.
_LARGE = 2**25


def release_freed() -> None:
    """Returns freed memory to the system. glibc would keep what the compiler's threads used, which is over 500 MB."""
    if psutil.LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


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
    devices = list(jax.tree.leaves(compiled.output_shardings)[0].addressable_devices)
    plan, on_cpu = compiled.memory_analysis(), devices[0].platform == "cpu"
    if plan is None:
        return
    needed = (plan.temp_size_in_bytes + plan.output_size_in_bytes) * (len(devices) if on_cpu else 1)
    needed += sum(x.nbytes for x in jax.tree.leaves(arguments) if isinstance(x, np.ndarray))
    if needed > (free := min(map(_free_bytes, devices))):
        elsewhere = "" if on_cpu else "on the CPU (--device cpu), on more devices (--devices N, devices=N), or "
        raise MemoryError(
            f"the solve needs {needed / 1e9:.3g} GB on the {devices[0].device_kind}, and {free / 1e9:.3g} GB are free; "
            f"solve it {elsewhere}by regions (--regions N, jaxba.solve_by_regions)"
        )
