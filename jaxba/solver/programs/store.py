"""Finds the compiled program for a call: in this process, on the disk, or else by compiling it."""

import collections
import contextlib
import functools
import gc
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.backend import get_default_device

from jaxba.arrays import Array, is_traced, renewed
from jaxba.solver.backend.tuning import COMPILER_OPTIONS
from jaxba.solver.devices.memory import check_fits, release_freed
from jaxba.solver.programs import disk, keys, traces

# A program takes up to 3,000 of the 65,530 memory mappings that Linux allows a process.
MOST_PROGRAMS = 16

# Traces functions of lists of arrays, given the arguments of a call. It also gives the tree of the first one's results.
Tracer = Callable[..., tuple[list[jax.stages.Traced], Any]]


class Program(NamedTuple):
    """Executables that take and return lists of arrays."""

    executables: list[jax.stages.Compiled]
    results: Any  # the tree of the first one's


_KEPT: collections.OrderedDict[Any, Program] = collections.OrderedDict()
_FINDING = threading.RLock()


def is_inside_jit() -> bool:
    """It may be so even where all arguments are concrete. `device_put` shows it without compiling anything."""
    return is_traced(jax.device_put(np.False_))


def _placement(x: Array) -> Any:
    return x.sharding if isinstance(x, jax.Array) and x.committed else None


def find(trace: Tracer, *arguments: Any, **statics: Any) -> Program:
    """The program of `trace(*arguments, **statics)`. The first executable takes the leaves of the arguments."""
    leaves, tree = jax.tree.flatten(arguments)
    types = tuple((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))
    placements = tuple(map(_placement, leaves))
    devices = frozenset().union(*(x.device_set for x in placements if x)) or frozenset([get_default_device()])
    call = trace, tree, types, tuple(statics.items())
    key = call, devices, placements if len(devices) > 1 else None, keys.settings()
    with _FINDING:
        if not (program := _KEPT.pop(key, None)):
            with _without_collecting():
                program = _load_or_compile(functools.partial(trace, *arguments, **statics), call, *devices)
        _KEPT[key] = program
        if len(_KEPT) > MOST_PROGRAMS:
            _KEPT.popitem(last=False)
            traces.forget()
    return program


def forget() -> None:
    """Drops the programs that this process keeps."""
    with _FINDING:
        _KEPT.clear()


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Tracing makes many objects and little garbage. Python would spend a third of the time in search of it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _events() -> Iterator[list[str]]:
    """What JAX reports meanwhile."""
    events: list[str] = []

    def listen(event: str, **_: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_listener(listen)


def _load_or_compile(trace: Tracer, call: Any, device: Any, *other_devices: Any) -> Program:
    folder = None if other_devices else disk.folder()
    key = folder and keys.of_call(call, device)
    if folder and key and (program := _load(folder, key, device)):
        return program
    traced, results = trace()
    lowerings, is_own = [each.lower() for each in traced], bool(key)
    if folder and not key and (program := _load(folder, key := keys.of_traces(traced, lowerings, device), device)):
        return program._replace(results=results)

    _announce(bool(folder))
    # Much of compiling takes one core, so several programs are compiled side by side.
    options = COMPILER_OPTIONS.get(device.platform)
    with _events() as events, ThreadPoolExecutor() as threads:
        program = Program(list(threads.map(lambda lowered: lowered.compile(options), lowerings)), results)
    # An executable that came from JAX's own cache serialises without an error, but then cannot run.
    if folder and key and "/jax/compilation_cache/cache_hits" not in events:
        with contextlib.suppress(Exception):  # a program that calls back into Python cannot be stored
            parts = [serialize_executable.serialize(executable) for executable in program.executables]
            disk.write(folder, key, pickle.dumps((parts, results if is_own else None)))
    release_freed()
    return program


def _load(folder: Path, key: str, device: Any) -> Program | None:
    if not (payload := disk.read(folder, key)):
        return None
    with contextlib.suppress(Exception):  # whatever is wrong with it, compiling again replaces it
        parts, results = pickle.loads(payload)
        load = serialize_executable.deserialize_and_load
        return Program(
            [load(code, inputs, outputs, device.client, [device]) for code, inputs, outputs in parts], results
        )
    return None


@functools.cache
def _announce(is_stored: bool) -> None:
    if sys.stderr and sys.stderr.isatty():
        later = "later runs load the result" if is_stored else "with no cache folder, each run does"
        print(f"jaxba: compiling for problems of this kind and size; {later}", file=sys.stderr)


def trace_plainly(*arguments: Any, function: Callable[..., Any], **statics: Any) -> tuple[list[Any], Any]:
    (leaves, tree), results = jax.tree.flatten(arguments), []

    def on_lists(leaves: list[Array]) -> list[Array]:
        outputs, structure = jax.tree.flatten(function(*jax.tree.unflatten(tree, leaves), **statics))
        results.append(structure)
        return outputs

    on_lists.__name__ = function.__name__
    return [jax.jit(on_lists).trace(leaves)], results[0]


def run(function: Callable[..., Any], *arguments: Any, **statics: Any) -> Any:
    """`jax.jit(function)` with the keywords static, but compiled once on a machine."""
    if is_traced(arguments) or jax.config.jax_disable_jit:
        return function(*jax.tree.map(jax.numpy.asarray, arguments), **statics)
    arguments = renewed(arguments)
    (executable,), results = find(trace_plainly, *arguments, function=function, **statics)
    check_fits(executable, arguments)
    return jax.tree.unflatten(results, executable(jax.tree.leaves(arguments)))


def run_for_host(function: Callable[..., Any], *arguments: Any, **statics: Any) -> Any:
    """`run`, with NumPy arrays for results that are not traced."""
    results = run(function, *arguments, **statics)
    return results if is_traced(results) else jax.tree.map(np.asarray, results)
