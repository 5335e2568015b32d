import gc
import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jaxba.solver.backend.tuning import TUNINGS, backend_kind
from jaxba.solver.programs import store

# Tracing and compiling take most of a test's time, and small inputs run fast however they were compiled. These settings
# make a program three times as quick to build. With XLA_FLAGS set, even to nothing, tests compile as users do.
FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_disable_hlo_passes=while-loop-invariant-code-motion,while-loop-constant-sinking,simplify-while-loops",
]
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
jax.config.update("jax_include_full_tracebacks_in_locations", False)
gc.set_threshold(200_000, 50, 1000)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="make a GPU's choices of kernels and sizes on the CPU")


def pytest_configure(config):
    if "JAXBA_CACHE" not in os.environ:  # workers and commands inherit it, and so share their programs
        os.environ["JAXBA_CACHE"] = folder = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder))
    if config.getoption("--accelerator"):
        TUNINGS["cpu"] = TUNINGS["accelerator"]


def pytest_itemcollected(item):
    if "data" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which are not part of the project."""
    folder = Path(os.environ.get("JAXBA_DATA", Path(__file__).parents[2] / "shared/data"))
    if not (folder / "bal").is_dir():
        pytest.skip("real data is absent: set JAXBA_DATA to a folder that holds bal/, colmap/ and so on")
    return folder


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=list(TUNINGS))
def each_backend(request, monkeypatch):
    """Makes the choices of each kind of device in turn. It does not reach into functions that are traced already."""
    monkeypatch.setitem(TUNINGS, backend_kind(), TUNINGS[request.param])


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def _release_programs():
    """Tests share their programs until those take half of the 65,530 memory mappings that Linux allows a process."""
    yield
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 32_000:
        jax.clear_caches()
        store.forget()
        gc.collect()
