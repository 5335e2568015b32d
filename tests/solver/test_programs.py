"""The store of compiled programs."""

import dataclasses
import functools
import io
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from jaxba import so3
from jaxba.solver.backend.tuning import TUNINGS, backend_kind, tuning
from jaxba.solver.programs import disk, keys, store, traces

TURNS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXBA_CACHE", str(tmp_path))
    store.forget()
    yield tmp_path / "programs"
    store.forget()


def as_new_process(function=so3.exp, x=TURNS):
    store.forget()
    jax.clear_caches()
    return store.run_for_host(function, x)


def check_exp():
    assert_allclose(as_new_process(), Rotation.from_rotvec(TURNS).as_matrix(), atol=1e-6)


def test_our_own_program_is_loaded_without_tracing(folder, monkeypatch):
    before = dict(jax.config.values)
    check_exp()
    monkeypatch.setattr(jax, "jit", None)
    check_exp()
    assert (len(list(folder.iterdir())), folder.stat().st_mode & 0o777) == (1, 0o700)
    assert jax.config.values == before


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(keys, "_SOURCE", "edited"),
        lambda patch: patch.setattr(jax, "__version__", "9"),
        lambda patch: patch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " "),
        lambda patch: patch.setattr(keys, "_processor", lambda device: "another"),
        lambda patch: patch.setitem(TUNINGS, backend_kind(), dataclasses.replace(tuning(), largest_tile=64)),
    ],
    ids=["source", "JAX", "flags", "processor", "tuning"],
)
def test_what_a_program_depends_on_is_in_its_key(folder, monkeypatch, compilations, change):
    check_exp()
    change(monkeypatch)
    check_exp()
    assert len(compilations) == len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("size", [1, 1000], ids=["a number", "an array"])
def test_an_edited_function_is_never_taken_for_the_old_one(folder, compilations, size):
    def times(weight):
        weights = np.full(size, weight, np.float32)

        @functools.wraps(so3.exp)
        def function(x):
            return jax.lax.fori_loop(0, 1, lambda _, x: x * weights, x)

        return function

    assert [as_new_process(times(weight), np.ones(1000, np.float32))[0] for weight in (2, 3, 2)] == [2, 3, 2]
    assert len(compilations) == 2


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]]
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    check_exp()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check_exp()
    check_exp()
    assert len(compilations) == 2


@pytest.mark.parametrize("trouble", ["off", "no folder", "shared"])
def test_it_works_without_a_folder_of_its_own(folder, monkeypatch, compilations, trouble):
    check_exp()
    (folder.parent / "file").touch()
    if trouble == "shared":
        folder.chmod(0o777)
    else:
        monkeypatch.setenv("JAXBA_CACHE", "off" if trouble == "off" else str(folder.parent / "file"))
    check_exp()
    assert len(compilations) == 2


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(disk, "MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        disk.write(disk.folder(), key, bytes(1000))
        os.utime(folder / key, (age, age))
    assert disk.read(folder, "a") == bytes(1000)
    disk.write(folder, "d", bytes(1000))
    assert sorted(path.name for path in folder.iterdir()) == ["a", "c", "d"]


def test_a_program_that_calls_back_into_python_still_runs(folder):
    def doubled(x):
        return jax.pure_callback(lambda x: 2 * np.asarray(x), x, x)

    for _ in range(2):
        assert_allclose(as_new_process(doubled), 2 * TURNS)


@pytest.mark.slow
def test_the_cache_of_jax_can_be_used_beside_ours(folder):
    script = "import numpy as np; from jaxba import so3; from jaxba.solver.programs.store import run;"
    script += "print(round(float(run(so3.exp, np.ones(3, np.float32)).trace()), 4))"
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(folder.parent / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for ours in ("off", str(folder.parent), str(folder.parent)):
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | theirs | {"JAXBA_CACHE": ours}
        )
        assert float(printed) == pytest.approx(1 + 2 * np.cos(3**0.5), abs=1e-4)


def test_a_process_keeps_a_bounded_number(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_PROGRAMS", 3)
    client = jax.devices()[0].client
    before = len(client.live_executables())
    for size in range(1, 12):
        assert store.run_for_host(jnp.sum, np.ones(size, np.float32)) == size
    assert len(client.live_executables()) <= before + 3


def test_traces_are_dropped_with_programs(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_PROGRAMS", 2)
    calls = []
    shared = traces.traced_once(lambda x: calls.append(x) or 2 * x)
    for size, expected in ((1, 1), (2, 1), (3, 1), (4, 2)):
        assert store.run_for_host(lambda x: shared(x.sum()), np.ones(size, np.float32)) == 2 * size
        assert len(calls) == expected


def test_a_terminal_is_told_once(folder, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    store._announce.cache_clear()
    for size in (1, 2):
        as_new_process(x=TURNS[:size])
    assert terminal.getvalue().count("compiling") == 1
    store._announce.cache_clear()
    as_new_process(x=TURNS[:1])
    assert terminal.getvalue().count("compiling") == 1


@pytest.mark.slow
def test_processes_share_the_folder_and_the_next_one_compiles_nothing(folder):
    script = (
        "import sys, jax, jaxba; events = [];"
        "jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name));"
        "scene = jaxba.synthetic.collection(int(sys.argv[1]), 60)[0]; assert jaxba.solve(scene).converged;"
        "print(sum(name.endswith('backend_compile_duration') for name in events))"
    )

    def start(images):
        return subprocess.Popen([sys.executable, "-c", script, str(images)], stdout=subprocess.PIPE)

    assert [int(each.communicate()[0]) for each in [start(5), start(6)]] <= [1, 1]
    assert (int(start(7).communicate()[0]), len(list(folder.iterdir()))) == (0, 1)
