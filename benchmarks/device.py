"""Checks the main jobs against the CPU on whatever device JAX finds, then times them, their alternatives and peers.

It needs no downloads. Each measurement has a process of its own. Several compile at once, and are then timed in turn.
"""

import argparse
import dataclasses
import functools
import importlib.util
import json
import multiprocessing
import os
import time
import traceback
from concurrent import futures
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

import jaxba
from benchmarks import device_peers, device_steps
from benchmarks.jobs import FIVE_STEPS, REPEATABLE, jobs
from jaxba.solver.backend.tuning import TUNINGS, backend_kind

# The differences from the CPU that count as right: of the cost, and of the poses or the gradient.
COST_ERROR, ARRAY_ERROR = 1e-4, 2e-2
LOOPS_IN_GRAPHS = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}
PCG = {"linear_solver": "pcg", "precision": "float32"}


@dataclasses.dataclass
class Task:
    job: str
    label: str = "jit"
    way: str = "jit"  # a key of `WAYS`
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    tuning: dict[str, Any] = dataclasses.field(default_factory=dict)
    compiler: dict[str, Any] = dataclasses.field(default_factory=dict)
    on_cpu: bool = False

    @property
    def name(self):
        return f"{self.job}, {self.label}"


def tasks():
    """The checks come first, since what no longer fits the time is left out. Each follows what it is compared with."""
    for job in (name for name in jobs() if name != "5M"):
        yield from (Task(job, "on the CPU", on_cpu=True), Task(job))
    if importlib.util.find_spec("torch"):
        yield from (Task("batch", "through PyTorch", "bridge"), Task("batch", "peer: plain PyTorch", "torch"))
    yield from (Task("small", "Python", "python"), Task("5M", "Python", "python"), Task("large", "alone", "steps"))
    if importlib.util.find_spec("jaxls"):
        for kind in ("dense_cholesky", "conjugate_gradient"):
            yield Task("small", f"peer: jaxls, {kind}", "jaxls", {"linear_solver": kind})
    yield Task("small", "PCG", options=PCG)
    yield Task("small", "PCG, loops in CUDA graphs", options=PCG, compiler=LOOPS_IN_GRAPHS)
    yield Task("small", "float64", options={"precision": "float64"})
    yield Task("large", "repeatable", options=PCG, compiler=REPEATABLE)
    for job, key, value in (
        ("small", "recycled_pairs", 0),
        ("large", "pcg_steps_per_test", 1),
        ("large", "largest_tile", 256),
    ):
        yield Task(job, f"PCG, {key}={value}", options=PCG, tuning={key: value})


def timed(call):
    """The median of up to 20 calls in about a second, and the last result."""
    times = []
    while len(times) < 3 or (len(times) < 20 and sum(times) < 1):
        began = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return float(np.median(times)), result


def _outcome(result):
    return {
        "cost": float(np.sum(result.cost)),
        "iterations": int(np.max(result.iterations)),
        "solver": result.linear_solver,
        "pcg_steps": int(np.max(result.history.linear_iterations)),
    }


def under_jit(task, job):
    arguments = jax.device_put(job.arguments)
    program = jax.jit(job.function).lower(*arguments).compile(task.compiler if jax.default_backend() == "gpu" else {})
    result, first = jax.device_get(program(*arguments))
    row = _outcome(result) | {"array": first}

    def measure():
        seconds, (_, last) = timed(lambda: program(*arguments))
        return [row | {"seconds": seconds, "repeats_exactly": np.array_equal(first, last)}]

    return (lambda: [row]) if task.on_cpu else measure


def from_python(task, job):
    """Whole calls on NumPy arrays, and then on arrays and a plan that are on the device."""
    (model, _), (resident, plan) = job.arguments, jax.device_put(job.arguments)
    costs = jaxba.solve(model).history.cost
    near = {"max_iterations": int(np.argmax(costs <= 1.001 * costs[-1]))}
    calls = {
        "from NumPy": functools.partial(jaxba.solve, model),
        "from NumPy, to 0.1%": functools.partial(jaxba.solve, model, **near),
        "on the device, to 0.1%": functools.partial(jaxba.solve, resident, plan=plan, **near),
    }
    for call in calls.values():
        call()
    return lambda: [
        {"part": part, "seconds": t} | _outcome(x) for part, (t, x) in zip(calls, map(timed, calls.values()))
    ]


def _other_call(call, compared):
    cost, array = call()
    row = {"cost": float(cost)} | ({"array": array.cpu().numpy()} if compared else {})
    return lambda: [row | {"seconds": timed(call)[0]}]


def _torch_device():
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


# Each compiles a task, and gives the function that times it.
WAYS = {
    "jit": under_jit,
    "python": from_python,
    "steps": lambda _, job: device_steps.step_times(job.arguments[0], timed),
    "bridge": lambda _, job: _other_call(
        device_peers.through_bridge(*job.arguments, _torch_device(), **FIVE_STEPS), True
    ),
    "torch": lambda _, job: _other_call(device_peers.plain_torch(*job.arguments, _torch_device()), False),
    "jaxls": lambda task, job: _other_call(device_peers.with_jaxls(job.arguments[0], **task.options), False),
}


_PREPARED = {}


def prepare(task, options):
    """In a process of its own, which keeps what it has compiled for `measure`."""
    if task.on_cpu:
        jax.config.update("jax_platforms", "cpu")
    TUNINGS[backend_kind()] = dataclasses.replace(TUNINGS[backend_kind()], **task.tuning)
    job = jobs(options.data, options.shrink)[task.job](**task.options if task.way == "jit" else {})
    began = time.perf_counter()
    _PREPARED["measure"] = WAYS[task.way](task, job)
    return {"first_seconds": time.perf_counter() - began, "device": jax.devices()[0].device_kind}


def measure():
    return _PREPARED["measure"]()


def checked(task, row, expected):
    """A peer need not be right, and a solve that is stopped early has another cost."""
    array, cpu = row.pop("array", None), expected.get(task.job)
    if task.on_cpu and array is not None:
        expected[task.job] = row["cost"], array
    elif cpu and array is not None:
        errors = abs(row["cost"] / cpu[0] - 1), float(np.linalg.norm(array - cpu[1]) / np.linalg.norm(cpu[1]))
        row |= {"errors": errors, "right": errors[0] < COST_ERROR and errors[1] < ARRAY_ERROR}
    return {"name": ", ".join(filter(None, (task.name, row.pop("part", "")))), **row}


def run(waiting, options):
    context, end, rows, expected = multiprocessing.get_context("spawn"), time.time() + options.seconds, [], {}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    while waiting and time.time() < end:
        # With a pool for each, a process that crashes takes no other with it.
        pools = [(task, futures.ProcessPoolExecutor(1, context)) for task in waiting[: options.processes]]
        prepared = [pool.submit(prepare, task, options) for task, pool in pools]
        futures.wait(prepared, end - time.time())
        for (task, pool), facts in zip(pools, prepared):
            try:
                found = facts.result(0), pool.submit(measure).result(max(end - time.time(), 10))
                rows += [checked(task, found[0] | row, expected) for row in found[1]]
            except TimeoutError:
                continue
            except Exception:
                rows.append({"name": task.name, "error": traceback.format_exc()})
            waiting.remove(task)
        for process in multiprocessing.active_children():
            process.kill()
    return {"jax": jax.__version__, "rows": rows, "left_out": [task.name for task in waiting]}


def show(report):
    table = Table("job", "time", "over the floor", "cost", "iterations", "PCG steps", "first call", "right", "repeats")
    for row in (row for row in report["rows"] if "seconds" in row):
        floor = f"{row['seconds'] / row['floor_seconds']:.1f}x" if "floor_seconds" in row else ""
        counts = (f"{row[key]:.7g}" if key in row else "" for key in ("cost", "iterations", "pcg_steps"))
        verdicts = ({True: "yes", False: "no", None: ""}[row.get(key)] for key in ("right", "repeats_exactly"))
        table.add_row(
            row["name"], f"{1e3 * row['seconds']:,.3f} ms", floor, *counts, f"{row['first_seconds']:.0f} s", *verdicts
        )
    table.caption = f"JAX {report['jax']} on {', '.join({row['device'] for row in report['rows'] if 'seconds' in row})}"
    Console(width=150, markup=False).print(table)
    for row in (row for row in report["rows"] if "error" in row):
        print(f"{row['name']} failed:\n{row['error']}")
    if report["left_out"]:
        print(f"Left out for lack of time: {'; '.join(report['left_out'])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help='only the rows whose names begin so, such as "small" or "batch, jit"')
    parser.add_argument("--data", type=Path, help="a folder that holds Ladybug-49 and parking-garage")
    parser.add_argument("--shrink", type=int, default=1, help="smaller scenes, to try the benchmark itself")
    parser.add_argument("--seconds", type=float, default=470, help="what has not ended by then is left out")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count(), 16), help="1 for a TPU")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    report = run([task for task in tasks() if task.name.startswith(tuple(options.names or [""]))], options)
    (options.output / "device.json").write_text(json.dumps(report, indent=1))
    show(report)
    if any("error" in row or not row.get("right", True) for row in report["rows"]):
        raise SystemExit("A job has failed, or its result differs from the CPU's")


if __name__ == "__main__":
    main()
