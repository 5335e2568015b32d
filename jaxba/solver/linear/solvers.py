"""The boundary behind which the linear solvers sit."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from jaxba.arrays import Array, Values, anywhere_in_batch, pytree, static
from jaxba.solver.backend.tuning import tuning
from jaxba.solver.devices import collectives
from jaxba.solver.factors.linearize import gradient, linearize
from jaxba.solver.factors.tiles import TiledProblem, tile
from jaxba.solver.factors.vectors import Vector, from_vector
from jaxba.solver.linear import dense, pcg
from jaxba.solver.linear.pairs import PairTiles
from jaxba.solver.linear.recycling import Directions
from jaxba.solver.linear.schur import Reduced, eliminate
from jaxba.solver.linear.sparse import inverse as sparse
from jaxba.solver.linear.sparse.structure import Structure
from jaxba.solver.problem import Problem

# Up to this many unknowns, the fallback solver's factor is kept for the second-order correction. A larger one is not,
# because a program must fill that space with zeros in every step that does not use it.
_KEPT_UNKNOWNS = 1500


@pytree
class LinearSolver:
    """A way to solve the reduced system.

    `stronger` takes over once the system has proved ill-conditioned, if it `suits` the graph.
    """

    kind: str = static()
    structure: Structure | None = None
    stronger: "LinearSolver | None" = None
    suits: Bool[Array, ""] = np.True_
    pairs: PairTiles | None = None  # for the dense solver, if the host has arranged them

    @property
    def is_exact(self) -> bool:
        """Whether `invert` gives the inverse itself. A guessed structure, which has no checksum, may miss entries."""
        return self.kind == "dense" or (self.structure is not None and self.structure.checksum is not None)

    def gives_way(self, ill_conditioned: Bool[Array, ""]) -> Bool[Array, ""]:
        assert self.stronger
        return anywhere_in_batch(jnp.logical_and(ill_conditioned, self.stronger.suits))

    def invert(self, reduced: Reduced) -> tuple[Partial, Bool[Array, ""]]:
        """An inverse of the reduced matrix, or a preconditioner for it, and whether the matrix was found positive."""
        if not reduced.size:
            return Partial(jnp.asarray), jnp.array(True)
        if self.kind == "pcg":
            return pcg.block_preconditioner(reduced), jnp.array(True)
        form = self.structure
        found = sparse.cholesky_inverse(reduced, form) if form else dense.cholesky_inverse(reduced, self.pairs)
        inverse, positive = found
        return inverse, collectives.everywhere(positive)

    def invert_if(self, needed: Bool[Array, ""], reduced: Reduced) -> tuple[Partial, Bool[Array, ""]]:
        """`invert`, or else zeros."""
        invert = jax.jit(LinearSolver.invert)
        shapes = invert.eval_shape(self, reduced)
        unused = functools.partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return lax.cond(needed, lambda: invert(self, reduced), unused)

    def preconditioner(
        self, reduced: Reduced, ill_conditioned: Bool[Array, ""], own: pcg.Operator | None
    ) -> pcg.Operator:
        """The inverse of whichever of the two solvers applies. The first one's may be given."""
        own = own or self.invert(reduced)[0]
        if not (stronger := self.stronger) or not reduced.size:
            return own
        needed = self.gives_way(ill_conditioned)
        strong = stronger.invert_if(needed, reduced)[0]
        return lambda r: lax.cond(needed, lambda: strong(r), lambda: own(r))


def solve_tightly(
    multiply: pcg.Operator, inverse: pcg.Operator, b: Array, slack: Array | None = None, tolerance: float = 0.0
) -> tuple[Array, pcg.Report]:
    """To `tolerance`, or as far as the precision allows."""
    # A cotangent may have any magnitude, and its squares must neither overflow nor vanish.
    largest = abs(b).max()
    scale, tolerance = jnp.where(largest > 0, largest, 1), max(tolerance, 1e-10 if b.dtype.itemsize == 8 else 1e-4)
    x, report = pcg.conjugate_gradient(multiply, inverse, b / scale, tolerance, slack=slack)
    return x * scale + 0 * largest, report  # a NaN in b must not pass for a zero


class Step(NamedTuple):
    vector: Vector
    report: pcg.Report
    curvature: Float[Array, ""]  # of the reduced matrix along the step, as a share of what the diagonal alone has
    inverse: Partial | None  # of the reduced matrix, if an exact solver may have been used
    has_inverse: Bool[Array, ""]  # one was


def solve_step(
    reduced: Reduced,
    b: Vector,
    solver: LinearSolver,
    enough: Array | None,
    directions: Directions | None,
    ill_conditioned: Bool[Array, ""],
) -> Step:
    """Solves the damped system.

    PCG may stop early once b^T x exceeds `enough`. If that is None, the solve is tight and has a derivative.
    """
    constant, stronger = lax.stop_gradient(reduced), solver.stronger
    if stronger and stronger.is_exact and 0 < reduced.size <= _KEPT_UNKNOWNS:
        has_inverse = solver.gives_way(ill_conditioned)
        prepared = {stronger.kind: stronger.invert_if(has_inverse, constant)}
    else:
        has_inverse, prepared = np.bool_(solver.is_exact), {} if stronger else {solver.kind: solver.invert(constant)}

    def solve(
        solver: LinearSolver, multiply: pcg.Operator, right: Array, gain: Array = 0.0
    ) -> tuple[Array, pcg.Report]:
        inverse, positive = prepared.get(solver.kind) or solver.invert(constant)
        if solver.is_exact or not reduced.size:
            return jnp.where(positive, inverse(right), 0), pcg.Report(jnp.int32(0), positive, directions)
        if enough is None:
            return solve_tightly(multiply, inverse, right)
        recycled = directions if solver.kind == "pcg" else None
        improved = recycled.improve(inverse, reduced.system.free.reduced) if recycled else inverse
        # Directions of little curvature hardly show in the residual, however far off the values are along them.
        tolerance = jnp.where(ill_conditioned, 1e-6, 1e-2).astype(right.dtype)
        least_gain = jnp.where(ill_conditioned, 0.01, 0.2).astype(right.dtype)
        x, report = pcg.conjugate_gradient(multiply, improved, right, tolerance, enough - gain, least_gain, recycled)
        return x, report._replace(directions=report.directions or directions)

    def solve_reduced(right: Array, gain: Array) -> tuple[Array, tuple[pcg.Report, Array]]:
        own = functools.partial(solve, solver)
        if enough is None and reduced.size:
            x, report = lax.custom_linear_solve(reduced.multiply, right, own, symmetric=True, has_aux=True)
        elif solver.stronger:
            choices = (functools.partial(solve, x, reduced.multiply, right, gain) for x in (solver.stronger, solver))
            x, report = lax.cond(solver.gives_way(ill_conditioned), *choices)
        else:
            x, report = own(reduced.multiply, right, gain)
        return x, (report, lax.stop_gradient((x * right).sum() / (x * x * reduced.system.diagonal.reduced).sum()))

    vector, (report, curvature) = reduced.solve(b, solve_reduced)
    exact = [prepared[x.kind][0] for x in (solver, stronger) if x and x.is_exact and x.kind in prepared]
    return Step(vector, report, curvature, exact[0] if exact else None, has_inverse)


def solve_linear(solver: LinearSolver, number: int, linear: Problem, starts: Values) -> Values:
    """The minimum of a linear problem, for each of a batch of fixed and starting values.

    It has nothing eliminated, and one factor without groups, on the slots of the factor with this `number`.
    """
    if structure := solver.structure:
        structure = dataclasses.replace(structure, targets=structure.targets[number:])
    solver = LinearSolver(solver.kind, structure)
    problem = TiledProblem(linear.variables, (tile(linear.factors[0], linear.variables, None, 0),), np.True_)
    system = linearize(problem, problem.values)
    eps = jnp.finfo(system.diagonal.reduced.dtype).eps
    reduced = eliminate(system, jax.tree.map(lambda d: 10 * eps * d, system.diagonal))
    inverse, _ = solver.invert(reduced)

    def minimum(values: Values) -> Values:
        b = jnp.where(system.free.reduced, -gradient(problem, values).reduced, 0)
        step = inverse(b) if solver.is_exact else solve_tightly(reduced.multiply, inverse, b)[0]
        return problem.retract(values, from_vector(problem, Vector(step, [])))

    # Under `vmap`, a CPU's sparse substitution would no longer be one kernel.
    return jax.vmap(minimum)(starts) if tuning().few_launches else lax.map(minimum, starts)
