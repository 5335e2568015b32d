"""What the caller of `solve` can choose."""

import dataclasses

import numpy as np
from jaxtyping import Float

from jaxba.arrays import Array, is_traced, pytree, static
from jaxba.geometry.losses import Loss, ScaledLoss

LINEAR_SOLVERS = "auto", "pcg", "dense", "sparse"
PRECISIONS = "auto", "float32", "float64"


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
        damping: A multiple of the Hessian's diagonal. A tiny amount is always kept, because the gauge may be free.
        point_damping: More of it for the eliminated variable, a scalar or one per value.
    """

    damping: Float[Array, ""] = 0.0
    point_damping: Float[Array, "..."] = 0.0


@pytree
class Implicit:
    """Differentiates the minimum, with the true Hessian.

    The minimum does not depend on where free values start. Their only gradient comes from the frame and scale
    that the solution is put back into.
    """


@pytree
class Unrolled:
    """Runs exactly `steps` iterations and differentiates through them, so starting values and damping get gradients."""

    steps: int = static()

    def __post_init__(self) -> None:
        if self.steps < 0:
            raise ValueError(f"steps must not be negative, got {self.steps}")


Method = LevenbergMarquardt | GaussNewton


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `solve`, which describes them."""

    loss: Loss
    max_iterations: int
    tolerance: Float[Array, ""]
    method: Method | None
    gradient: Implicit | Unrolled
    linear_solver: str
    precision: str

    def __post_init__(self) -> None:
        loss = self.loss
        if not isinstance(loss, Loss):
            raise TypeError(f"loss must be a loss such as jaxba.Huber(1.0) or jaxba.CustomLoss(function), got {loss!r}")
        if isinstance(loss, ScaledLoss) and (np.ndim(loss.scale) or not (is_traced(loss) or loss.scale > 0)):
            raise ValueError(f"the loss scale must be one positive number, got {loss.scale}")
        for name, value in (("max_iterations", self.max_iterations), ("tolerance", self.tolerance)):
            if not is_traced(value) and not value >= 0:
                raise ValueError(f"{name} must not be negative, got {value}")
        for name, choices in (("linear_solver", LINEAR_SOLVERS), ("precision", PRECISIONS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {getattr(self, name)!r}")
