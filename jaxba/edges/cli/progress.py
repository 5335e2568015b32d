"""Runs a solve in short stretches, so that it can show progress and be interrupted."""

import math
import threading
from collections.abc import Callable
from typing import Any

from rich.console import Console

from jaxba.edges.stretches import stretches
from jaxba.models.solve import as_problem
from jaxba.solver.plan import row_count
from jaxba.solver.result import Result

_STRETCH_SECONDS = 4  # each stretch lays out the rows anew, and forgets what PCG had learnt
# A cautious guess at an iteration, in seconds a row, with and without points.
_ROW_SECONDS = {True: 2e-6, False: 5e-5}


class _Abandoned(Exception):
    pass


class BackgroundSolve(threading.Thread):
    """Python cannot interrupt compiled code or the compiler, so they run here while the main thread waits.

    `job` gets this thread, whose `solve` stands in for jaxba's, and returns the result.
    """

    def __init__(self, job: Callable[["BackgroundSolve"], Result[Any]]) -> None:
        super().__init__(daemon=True)
        self.job = job
        self.result: Result[Any] | None = None
        self.error: Exception | None = None
        self.abandoned, self.finished = threading.Event(), threading.Event()

    def publish(self, result: Result[Any]) -> None:
        """Makes this the best state so far."""
        if self.abandoned.is_set():
            raise _Abandoned
        self.result = result

    def solve(self, model: Any, max_iterations: int, **options: Any) -> Result[Any]:
        problem = as_problem(model, None)
        first = math.ceil(_STRETCH_SECONDS / _ROW_SECONDS[bool(problem.eliminated)] / max(row_count(problem), 1))
        for result in stretches(model, max_iterations, lambda: _STRETCH_SECONDS, first, **options):
            self.publish(result)
        return result

    def run(self) -> None:
        try:
            self.result = self.job(self)
        except Exception as error:
            self.error = error
        finally:
            self.finished.set()

    def watch(self, console: Console, on_progress: Callable[[Result[Any]], None] | None = None) -> bool:
        """Shows progress until the solve ends. Returns whether Ctrl-C ended it; `result` is then the best so far."""
        try:
            self.start()
            with console.status("starting") as line:
                while not self.finished.wait(0.1):
                    if result := self.result:
                        line.update(
                            f"iteration {result.iterations}  cost {result.cost:.6e}  RMS {result.rms_error:.4g} px"
                        )
                        if on_progress:
                            on_progress(result)
        except KeyboardInterrupt:
            self.abandoned.set()
            return True
        if self.error:
            raise self.error
        return False
