"""The sizes and choices for each kind of device. `benchmarks.device` tries others."""

import dataclasses

import jax

# For the programs that jaxba compiles itself, by platform.
COMPILER_OPTIONS = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,  # or else XLA leaves half of an AVX-512 register unused
        # The first leaves a loop over small chunks unvectorised. The second stores what takes less to compute again.
        "xla_disable_hlo_passes": "small-while-loop-hoisting,while-loop-invariant-code-motion",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",  # fewer live arrays stay in the cache
    }
}
# XLA leaves many loops of an odd length unvectorised on a CPU, so long arrays are padded to a multiple of this.
VECTOR_MULTIPLE = 128


@dataclasses.dataclass(frozen=True)
class Tuning:
    largest_tile: int
    chunk_rows: int  # a pass over more rows than twice this takes about this many at a time
    tiles_per_value: int  # up to this many, tiles add their sums straight to the values that they read
    pcg_steps_per_test: int  # a GPU waits for the host at each test of a loop's condition
    recycled_pairs: int  # the most search directions that PCG remembers
    dense_flops: tuple[float, float]  # what forming and factoring S may cost before PCG is faster: once, and a row
    pairs_from_flops: float  # a dense S that costs more than this may be summed from pairs of rows
    chunk_pairs: int  # this many at a time
    cluster_numbers: int  # the sparse solver multiplies out this many numbers at a time
    float64_rows: int  # under a trace, up to this many rows float64 costs less than to compile for float32 as well
    cheap_float64: bool  # it takes less than twice as long as float32
    sorts_quickly: bool  # more so than NumPy does on the host
    fuses_rows: bool  # XLA fuses gathers and arithmetic into sums, and gives a kernel several outputs
    few_launches: bool  # a kernel or a turn of a loop costs microseconds, however little it does
    serial_lapack_size: int  # for larger matrices LAPACK wakes threads, which spin on the cores that kernels need


TUNINGS = {
    "cpu": Tuning(
        largest_tile=128,
        chunk_rows=2**16,
        tiles_per_value=0,
        pcg_steps_per_test=1,
        recycled_pairs=48,
        dense_flops=(1e8, 2e3),
        pairs_from_flops=2e9,
        chunk_pairs=2**11,
        cluster_numbers=2**17,
        float64_rows=2**17,
        cheap_float64=True,
        sorts_quickly=False,
        fuses_rows=False,
        few_launches=False,
        serial_lapack_size=31,
    ),
    "accelerator": Tuning(
        largest_tile=128,
        chunk_rows=2**23,
        tiles_per_value=2048,
        pcg_steps_per_test=4,
        recycled_pairs=48,
        dense_flops=(1e10, 2e4),
        pairs_from_flops=5e10,
        chunk_pairs=2**18,
        cluster_numbers=2**25,
        float64_rows=10_000,
        cheap_float64=False,
        sorts_quickly=True,
        fuses_rows=True,
        few_launches=True,
        serial_lapack_size=2**31,
    ),
}


def _platform() -> str:
    chosen = jax.default_device.value  # a device, the name of a platform, or None
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def backend_kind() -> str:
    return "cpu" if _platform() == "cpu" else "accelerator"


def tuning() -> Tuning:
    return TUNINGS[backend_kind()]


def supports_float64() -> bool:
    return _platform() != "tpu"
