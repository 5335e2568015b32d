"""Sizes that change the speed and the memory of a solve, but not its answer. `benchmarks.device` tries others."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Tuning:
    largest_tile: int
    chunk_rows: int  # a pass over more rows than twice this takes about this many at a time
    pcg_steps_per_test: int  # a GPU waits for the host at each test of a loop's condition
    dense_flops_per_row: float  # what forming and factoring S may cost, before PCG is the faster
    cluster_numbers: int  # the sparse solver multiplies out this many numbers at a time
    float64_rows: int  # under a trace, up to this many rows float64 costs less than to compile for float32 as well
    cheap_float64: bool  # it takes less than twice as long as float32


TUNINGS = {
    "cpu": Tuning(128, 2**16, 1, 2e3, 2**17, 2**17, True),
    "accelerator": Tuning(128, 2**23, 1, 2e5, 2**25, 10_000, False),
}


def backend_kind() -> str:
    return "cpu" if jax.default_backend() == "cpu" else "accelerator"


def tuning() -> Tuning:
    return TUNINGS[backend_kind()]
