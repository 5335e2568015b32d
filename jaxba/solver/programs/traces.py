"""Functions whose traces are shared within a program, and between programs for as long as those are kept."""

from collections.abc import Callable
from typing import Any

import jax

_JITTED: list[Any] = []


def traced_once[**P, T](function: Callable[P, T], **options: Any) -> Callable[P, T]:
    """`jax.jit`, for a function that is only called under a trace."""
    _JITTED.append(jax.jit(function, **options))
    return _JITTED[-1]


def forget() -> None:
    """JAX would keep about a megabyte for each residual that the process has met."""
    for jitted in _JITTED:
        jitted.clear_cache()
