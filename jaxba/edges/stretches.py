"""Runs a solve a few iterations at a time, since Python cannot interrupt compiled code."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxba.models.solve import solve, with_shared_plan
from jaxba.solver.result import Result, Status

_LONGEST_STRETCH = 100  # the length of the history up to here shares one compiled program


def stretches(
    model: Any, max_iterations: int, seconds: Callable[[], float], first: int, **options: Any
) -> Iterator[Result[Any]]:
    """The result so far after each stretch. That has `first` iterations, and then takes at most about `seconds()`."""
    last, stretch, done = options.pop("resume", None), min(first, _LONGEST_STRETCH), 0
    options = with_shared_plan(model, options)
    while True:
        began, before = time.perf_counter(), int(last.iterations) if last else 0
        yield (last := solve(model, max_iterations=min(stretch, max_iterations - done), resume=last, **options))
        done += int(last.iterations) - before
        if last.status != Status.MAX_ITERATIONS or done >= max_iterations:
            return
        affordable = int(stretch * seconds() / (time.perf_counter() - began))
        stretch = max(1, min(affordable, 4 * stretch, _LONGEST_STRETCH))


def solve_within(seconds: float, model: Any, max_iterations: int, **options: Any) -> Result[Any]:
    """As `solve`, but no iteration starts after this time. Compiling the first does not count."""
    result = solve(model, max_iterations=0, **options)
    deadline, before = time.perf_counter() + seconds, int(result.iterations)
    # Half of what is left, as later iterations may take longer than earlier ones.
    results = stretches(model, max_iterations, lambda: (deadline - time.perf_counter()) / 2, 1, **options)
    while result.status == Status.MAX_ITERATIONS and result.iterations - before < max_iterations:
        if time.perf_counter() >= deadline:
            return dataclasses.replace(result, status_code=np.int32(Status.TIME_LIMIT))
        result = next(results)
    return result
