"""Solving with heavy outliers: solve, drop what does not fit, and solve again."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxba.arrays import Array, is_traced, pytree
from jaxba.geometry.losses import Cauchy, Loss, ScaledLoss
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve, with_shared_plan
from jaxba.models.workflows.diagnostics import MIN_ANGLE, Diagnosis, counted
from jaxba.solver.result import Result, continued

_ROUNDS = 3


@pytree
class Dropped:
    """The observations that were masked, each under the first reason that applies."""

    depth: Bool[Array, "*observations"]
    error: Bool[Array, "*observations"]
    angle: Bool[Array, "*observations"]

    @property
    def any(self) -> Bool[Array, "*observations"]:
        return self.depth | self.error | self.angle

    def counts(self) -> dict[str, int]:
        return {name: int(mask.sum()) for name, mask in vars(self).items()}

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} by {name}" for name, count in self.counts().items())
        return f"{self.any.sum():,} observations: {reasons}"


@pytree
class FilteredResult(Result[Scene]):
    """A `Result` over all rounds. `cost` is that of the observations that were kept, and the rest are `dropped`."""

    dropped: Dropped = None  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{Result.__str__(self)}\n  dropped    {self.dropped}"

    __repr__ = __str__


def _judge(scene: Scene, max_error: float, min_depth: float, min_angle: float, points_fixed: Array) -> Dropped:
    given = counted(scene)
    with np.errstate(all="ignore"):
        depth = given & ~(scene.depths() > min_depth)
        error = given & ~depth & ~(np.linalg.norm(scene.residuals(), axis=-1) <= max_error)
    rest = given & ~depth & ~error
    diagnosis = Diagnosis(dataclasses.replace(scene, mask=rest))
    weak = (diagnosis.angles < min_angle) & ~diagnosis.has_depth & ~points_fixed
    return Dropped(depth, error, rest & weak.take(scene.observation_indices()[1], mode="clip"))


def solve_and_filter(
    scene: Scene,
    *,
    max_error: float = 4.0,
    min_depth: float = 0.0,
    min_angle: float = MIN_ANGLE,
    anneal: float = 1.0,
    loss: Loss | None = None,
    solver: Callable[..., Result[Scene]] = solve,
    **options: Any,
) -> FilteredResult:
    """Solves, masks the observations that do not fit, and solves again, until the mask settles or three times.

    Each round judges all observations anew, so one that was dropped can return. It runs outside `jit`.

    Args:
        max_error: In pixels.
        min_depth: In the scene's units.
        min_angle: A point whose remaining rays span less than this, in radians, loses them too.
        anneal: The loss's scale starts this many times larger, and shrinks by at most 4 times a stage.
            It helps where the start is many scales off.
        loss: The default is `Cauchy(max_error / 4)`.
        solver: Stands in for `solve`.
        **options: As for `solve`. `max_iterations` holds for each stage.
    """
    if not isinstance(scene, Scene) or is_traced(scene):
        raise TypeError("solve_and_filter takes a Scene, outside jit")
    if not (max_error > 0 and min_angle >= 0 and 1 <= anneal < math.inf):
        raise ValueError("max_error must be positive, min_angle at least 0, and anneal at least 1")
    loss = loss or Cauchy(min(max_error, 1e6) / 4)
    if anneal > 1 and not isinstance(loss, ScaledLoss):
        raise ValueError("anneal needs a loss with a scale, such as Cauchy")
    scene = jax.device_get(scene)
    given = np.ones(scene.pixels.shape[:-1], bool) if scene.mask is None else scene.mask
    points_fixed = ~scene.to_problem(options.get("fixed")).variables["points"].unfixed().any(1)
    options = with_shared_plan(scene, options)
    results: list[Result[Scene]] = []

    def stage(mask: Array, widening: float, **more: Any) -> Scene:
        start = dataclasses.replace(results[-1].solution if results else scene, mask=mask)
        widened = type(loss)(loss.scale * widening) if isinstance(loss, ScaledLoss) else loss
        results.append(solver(start, loss=widened, **options | more))
        return dataclasses.replace(results[-1].solution, mask=given)

    # Only the last solve needs the full tolerance.
    rough = {"tolerance": max(options.get("tolerance", 0), 1e-4)}
    for widening in np.geomspace(anneal, 1, 1 + math.ceil(math.log(anneal, 4))).tolist():
        solved = stage(given, widening, **rough)
    earlier = None
    for remaining in reversed(range(_ROUNDS)):
        dropped = _judge(solved, max_error, min_depth, min_angle, np.asarray(points_fixed))
        if dropped.any.any() and dropped.any[counted(scene)].all():
            raise ValueError(f"nothing would be left after dropping {dropped}")
        last = not remaining or np.array_equal(dropped.any, earlier)  # type: ignore[arg-type]
        solved, earlier = stage(given & ~dropped.any, 1.0, **({} if last else rough)), dropped.any
        if last:
            break
    whole = results[0]
    for later in results[1:]:
        whole = continued(whole, later)
    return FilteredResult(**vars(whole), dropped=dropped)
