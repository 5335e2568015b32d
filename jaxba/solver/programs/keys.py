"""Names a compiled program by everything that it depends on, so that a stale one is never loaded."""

import hashlib
import io
import os
import pickle
import re
import sys
import types
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import psutil
from jax.extend.core import Literal, subjaxprs
from jaxlib.xla_client import get_topology_for_devices

from jaxba.solver.backend.tuning import COMPILER_OPTIONS, tuning

# The source of these is covered by `_SOURCE` and by the versions.
_KNOWN_PACKAGES = {"jaxba", "jax", "jaxlib", "numpy", "builtins", "copyreg", "functools"}
# Settings that only choose devices or what is reported. The command line changes some of them.
_BESIDE_THE_POINT = re.compile("platform|device|cache|traceback|logging|_log_")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


# It is read on import, since files that are edited later are not the code that runs.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))).hexdigest()
_SETTINGS = [name for name in jax.config.values if not _BESIDE_THE_POINT.search(name)]


def settings() -> tuple[Any, ...]:
    """What can change between two calls in one process, besides the arguments."""
    values = jax.config.values
    return tuning(), *(values[name] for name in _SETTINGS)


def _processor(device: Any) -> int:
    """What JAX's own cache goes by. It covers the CPU with its features, or the accelerator."""
    return get_topology_for_devices([device]).fingerprint()


def _machine(device: Any) -> tuple[Any, ...]:
    versions = sys.version, jax.__version__, jaxlib.__version__, np.__version__, device.client.platform_version
    # XLA cuts a kernel into as many parts as the process may use cores.
    cores = os.cpu_count() if psutil.MACOS else len(psutil.Process().cpu_affinity())
    flags = COMPILER_OPTIONS, os.environ.get("XLA_FLAGS", ""), os.environ.get("LIBTPU_INIT_ARGS")
    return _SOURCE, versions, _processor(device), device.id, device.device_kind, cores, flags, settings()


def is_own(code: Any) -> bool:
    """Whether a function or a class comes from this package, or from one that it is built on."""
    return str(getattr(code, "__module__", None)).partition(".")[0] in _KNOWN_PACKAGES


class _Describer(pickle.Pickler):
    """Writes out equal objects alike, functions included, and refuses any that hold a user's code."""

    def reducer_override(self, thing: Any) -> Any:
        if callable(thing) and thing is vars(jnp).get(name := getattr(thing, "__name__", "")):
            return list, (["jax.numpy", name],)
        if isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType) and not is_own(thing):
            raise pickle.PicklingError
        if not isinstance(thing, types.FunctionType):
            return NotImplemented
        # `functools.wraps` can give our module's name to a user's function, but not our globals.
        if thing.__globals__["__name__"].partition(".")[0] not in _KNOWN_PACKAGES:
            raise pickle.PicklingError
        place = thing.__globals__["__name__"], thing.__code__.co_qualname, thing.__code__.co_firstlineno
        closure = [cell.cell_contents for cell in thing.__closure__ or ()]
        return list, ([place, closure, thing.__defaults__, thing.__kwdefaults__],)


def of_call(call: Any, device: Any) -> str | None:
    """From the functions, static arguments and types of a call. None if a user's code takes part."""
    describer = _Describer(description := io.BytesIO())
    describer.fast = True  # or else the text would depend on which equal objects are one and the same
    try:
        describer.dump(call)
    except pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError:
        return None
    return _digest(_machine(device), description.getvalue())


def of_traces(traces: list[Any], lowerings: list[Any], device: Any) -> str:
    """From the programs themselves. Their text leaves out large constants, such as weights in a closure."""
    contents, seen, pending = hashlib.sha256(), set(), [traced.jaxpr for traced in traces]
    for lowered in lowerings:
        contents.update(lowered.as_text().encode())
    while pending:
        if id(jaxpr := pending.pop()) not in seen:
            seen.add(id(jaxpr))
            pending += subjaxprs(jaxpr)
            operands = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
            for constant in (*jaxpr.consts, *(x.val for x in operands if isinstance(x, Literal) and np.ndim(x.val))):
                is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
                contents.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return _digest(_machine(device), contents.hexdigest())
