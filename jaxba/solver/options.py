"""The choices that `solve` takes as values: how to step, and how to differentiate."""

from jaxtyping import Float

from jaxba.arrays import Array, pytree, static


@pytree
class LevenbergMarquardt:
    """Keeps only steps that lower the cost, and adapts the damping.

    Attributes:
        damping: The first damping, as a multiple of the Hessian's diagonal, which has a floor.
        point_damping: More of it for the eliminated variable, a scalar or one per value. It stays the same throughout.
    """

    damping: Float[Array, ""] = 1e-4
    point_damping: Float[Array, "..."] = 0.0


@pytree
class GaussNewton:
    """Takes every finite step, at constant damping. The cost may rise.

    Attributes:
        damping: A multiple of the Hessian's diagonal. It is raised to at least a trace, because the gauge may be free.
        point_damping: More of it for the eliminated variable, a scalar or one per value.
    """

    damping: Float[Array, ""] = 0.0
    point_damping: Float[Array, "..."] = 0.0


@pytree
class Implicit:
    """Differentiates the minimum, with the true Hessian. Free starting values get no gradient beyond the gauge."""


@pytree
class Unrolled:
    """Runs exactly `steps` iterations and differentiates through them, so starting values and damping get gradients."""

    steps: int = static()

    def __post_init__(self) -> None:
        if self.steps < 0:
            raise ValueError(f"steps must not be negative, got {self.steps}")


Method = LevenbergMarquardt | GaussNewton
