"""Runs a solve a few iterations at a time, since Python cannot interrupt compiled code."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxba.models.solve import as_problem, plan, solve
from jaxba.solver.plan import can_be_padded, row_count
from jaxba.solver.result import Result, Status

_LONGEST_STRETCH = 100  # the length of the history up to here shares one compiled program
# A cautious guess at an iteration, in seconds a row, with and without points.
_ROW_SECONDS = {True: 2e-6, False: 5e-5}


def stretches(model: Any, max_iterations: int, seconds: Callable[[], float], **options: Any) -> Iterator[Result[Any]]:
    """The result so far after each stretch, the next of which should take at most `seconds()`."""
    problem = as_problem(model, None)
    if not options.get("plan") and (options.get("devices") or not can_be_padded(problem)):
        options["plan"] = plan(model, options.get("linear_solver", "auto"), options.get("devices"))
    affordable = seconds() / _ROW_SECONDS[bool(problem.eliminated)] / max(row_count(problem), 1000)
    last, stretch, done = options.pop("resume", None), int(np.clip(affordable, 1, _LONGEST_STRETCH)), 0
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
    results = stretches(model, max_iterations, lambda: (deadline - time.perf_counter()) / 2, **options)
    while result.status == Status.MAX_ITERATIONS and result.iterations - before < max_iterations:
        if time.perf_counter() >= deadline:
            return dataclasses.replace(result, status_code=np.int32(Status.TIME_LIMIT))
        result = next(results)
    return result
