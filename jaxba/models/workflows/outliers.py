"""Solving with heavy outliers, and from a rough start."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from jaxba.arrays import Array, is_traced, pytree
from jaxba.geometry.losses import Cauchy, Loss, ScaledLoss
from jaxba.models.scene.assembly import PER_OBSERVATION
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import solve, with_shared_plan
from jaxba.models.workflows.diagnostics import MIN_ANGLE, Diagnosis, counted
from jaxba.models.workflows.recovery import Movable, reregistered, retriangulated, support
from jaxba.solver.result import Result

# The first solve takes all observations. Each of the next takes those within `_GATE` times the largest error, with a
# loss `_WIDE` times as wide as the last one's, until no more than the share `_SETTLED` of them comes or goes. They are
# short, since finding lost points again gains more than iterating on the others.
_GATE, _WIDE, _SETTLED = 2, 4, 0.001
_EARLY_SOLVES, _EARLY_ITERATIONS, _EARLY_TOLERANCE = 3, 6, 1e-3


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


def _judge(scene: Scene, max_error: float, min_depth: float, min_angle: float, free: Bool[Array, "points"]) -> Dropped:
    with np.errstate(all="ignore"):
        depth = ~(scene.depths() > min_depth)
        error = ~depth & ~(np.linalg.norm(scene.residuals(), axis=-1) <= max_error)
    rest = ~depth & ~error
    diagnosis = Diagnosis(dataclasses.replace(scene, mask=rest))
    weak = (diagnosis.angles < min_angle) & ~diagnosis.has_depth & free
    return Dropped(depth, error, rest & weak[scene.point_index])


def _verified(scene: Scene, fits: Bool[Array, "observations"], movable: Movable) -> Bool[Array, "observations"]:
    """Those that fit, but for the points that only two views agree on while another does not.

    Two rays meet by chance, or for the wrong poses, so such points would confirm whatever the poses are now.
    """
    doubtful = (support(scene, fits) < 3) & (support(scene, ~fits) > 0)
    return fits & ~(doubtful & movable.points[scene.point_index])


def _per_observation(scene: Scene) -> dict[str, Any]:
    return {name: getattr(scene, name) for name in PER_OBSERVATION}


class _Solves:
    """Solves a list of observations again and again, as the scene that the caller gave, and keeps one result."""

    def __init__(self, given: Scene, solver: Callable[..., Result[Scene]], options: dict[str, Any]) -> None:
        self.solver, self.options, self.rows = solver, with_shared_plan(given, options), counted(given)
        self.given = dataclasses.replace(given, mask=np.ones_like(self.rows) if given.mask is None else given.mask)
        # This checks the input, takes it to the frame of its priors, and measures its cost.
        self.result = solver(self.given, **self.options | {"max_iterations": 0})
        self.fresh_control = self.result.control
        arrays = _per_observation(given) | dict(zip(("image_index", "point_index"), given.observation_indices()))
        self.start = dataclasses.replace(self.result.solution, **jax.tree.map(lambda x: x[self.rows], arrays))

    def spread(self, listed: Bool[Array, "observations"]) -> Bool[Array, "*observations"]:
        whole = np.zeros_like(self.rows)
        whole[self.rows] = listed
        return whole

    def solve(self, scene: Scene, kept: Bool[Array, "observations"], **changes: Any) -> Scene:
        mask = self.given.mask & ~self.spread(~kept)
        masked = dataclasses.replace(scene, **_per_observation(self.given) | {"mask": mask})
        # The damping begins again, but a scene that has proved ill-conditioned keeps its stronger linear solver.
        control = dataclasses.replace(self.fresh_control, ill_conditioned=self.result.control.ill_conditioned)
        resume = dataclasses.replace(self.result, solution=masked, control=control)
        self.result = self.solver(masked, **self.options | changes | {"resume": resume})
        return dataclasses.replace(self.result.solution, **_per_observation(scene))

    def solve_briefly(self, scene: Scene, kept: Bool[Array, "observations"], scale: float) -> Scene:
        iterations = min(self.options["max_iterations"], _EARLY_ITERATIONS)
        tolerance = max(self.options["tolerance"], _EARLY_TOLERANCE)
        return self.solve(scene, kept, loss=Cauchy(scale), max_iterations=iterations, tolerance=tolerance)


def solve_and_filter(
    scene: Scene,
    *,
    max_error: float = 4.0,
    min_depth: float = 0.0,
    min_angle: float = MIN_ANGLE,
    anneal: float = 4.0,
    loss: Loss | None = None,
    solver: Callable[..., Result[Scene]] = solve,
    **options: Any,
) -> FilteredResult:
    """Solves a scene that has wrong observations, and maybe a rough start, and masks those that do not fit.

    Between its solves it triangulates lost points and registers lost images again, and judges all observations anew,
    so one that it dropped can return. It runs outside `jit`.

    Args:
        max_error: In pixels.
        min_depth: In the scene's units.
        min_angle: A point whose remaining rays span less than this, in radians, loses them too.
        anneal: The first solve takes Cauchy's loss, with a scale this many times that of `loss`.
        loss: Of the last solve. The default is `Cauchy(max_error / 4)`.
        solver: Stands in for `solve`.
        **options: As for `solve`. `max_iterations` holds for each solve, and `tolerance` is 1e-4 by default.
    """
    if not isinstance(scene, Scene) or is_traced(scene):
        raise TypeError("solve_and_filter takes a Scene, outside jit")
    if not (max_error > 0 and min_angle >= 0 and 1 <= anneal < math.inf):
        raise ValueError("max_error must be positive, min_angle at least 0, and anneal at least 1")
    loss = loss or Cauchy(min(max_error, 1e6) / 4)
    scale = float(loss.scale) if isinstance(loss, ScaledLoss) else min(max_error, 1e6) / 4
    solves = _Solves(jax.device_get(scene), solver, {"max_iterations": 100, "tolerance": 1e-4, "loss": loss} | options)
    start, movable, gate = solves.start, Movable.of(solves.given, options.get("fixed")), _GATE * max_error

    def recovered(scene: Scene, limit: float) -> tuple[Scene, Array, bool]:
        scene, errors = retriangulated(scene, movable, limit / 2, min(limit, 1e6) / 4)
        if not (moved := reregistered(scene, errors, start, movable, gate)):
            return scene, errors, False
        return *retriangulated(moved.with_depths_fitted(), movable, limit / 2, min(limit, 1e6) / 4), True

    scene, kept = retriangulated(start, movable, max_error, None)[0].with_depths_fitted(), counted(start)
    scene = solves.solve_briefly(scene, kept, anneal * scale)
    for _ in range(_EARLY_SOLVES):
        scene, errors, moved = recovered(scene, gate)
        earlier, kept = kept, _verified(scene, errors <= gate, movable)
        if not moved and (kept != earlier).sum() <= _SETTLED * len(kept):
            break
        scene = solves.solve_briefly(scene, kept, _WIDE * scale)
    scene = recovered(scene, max_error)[0]
    dropped = _judge(scene, max_error, min_depth, min_angle, movable.points)
    if dropped.any.size and dropped.any.all():
        raise ValueError(f"nothing would be left after dropping {dropped}")
    solves.solve(scene, ~dropped.any)
    return FilteredResult(**vars(solves.result), dropped=jax.tree.map(solves.spread, dropped))
