"""Starts JAX on the device that a user asked for, or says why it cannot."""

import logging

import jax

_EXTRAS = {
    "gpu": '".[cuda]" adds support for NVIDIA drivers from 580, and ".[cuda12]" for older drivers and cards',
    "tpu": '".[tpu]" adds support',
}


def require(kind: str | None) -> None:
    """Raises `ValueError`, with JAX's reason, if it cannot start or has no device of this kind."""
    try:
        jax.devices(kind)
    except (RuntimeError, AssertionError) as error:
        reason = " ".join(str(error).split()) or "none is visible"
        hint = f"; in a checkout, pip install {_EXTRAS[kind]}" if kind in _EXTRAS else ""
        raise ValueError(f"JAX finds no {kind or 'usable'} device ({reason}){hint}") from None


def start_for_command(kind: str | None, cpu_devices: int | None = None) -> None:
    """Also sets what suits a process of our own."""
    if cpu_devices:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if kind:
        # JAX demands every platform that is listed, and reads "gpu" as all makers'. Left alone, it prefers any GPU.
        jax.config.update("jax_platforms", "" if kind == "gpu" else kind)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    require(kind)
    if jax.config.values["jax_logging_level"] in (None, "NOTSET"):
        # On some CPUs, XLA reports each cached program as made for another machine. JAX's own warnings still show.
        jax.config.update("jax_logging_level", "CRITICAL")
        logging.getLogger("jax").setLevel(logging.WARNING)
