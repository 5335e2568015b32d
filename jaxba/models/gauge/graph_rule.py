"""The gauge rule for pose graphs: the first pose of each connected part is held, unless something else holds it."""

import jax
import numpy as np
from jaxtyping import Bool

from jaxba.arrays import Array, Values, max_at, namespace, take
from jaxba.geometry.groups import GROUPS, Group
from jaxba.models.gauge.parts import components
from jaxba.models.gauge.roles import Measures, Role, measures, slot_roles
from jaxba.solver.problem import Factor, Problem
from jaxba.solver.rows import Row, for_each_row, observed_values, readers


def _bodies(problem: Problem) -> dict[str, Group]:
    groups = {group.dof: group for group in GROUPS.values()}
    return {name: groups[v.dof] for name, v in problem.variables.items() if v.role is Role.BODY and len(v)}


def _depends_on_frame(problem: Problem, factor: Factor, group: Group) -> Bool[Array, "*rows"]:
    """Whether a row feels a large move of the whole world, compared with the same move of its first pose alone."""
    slots = [slot for slot, role in enumerate(slot_roles(problem, factor)) if role is Role.BODY]
    step = np.linspace(0.3, 0.7, group.dof)
    step[group.translation] *= 100

    def depends(row: Row, values: list[Array]) -> Array:
        def change(move: Array, slots: list[int]) -> Array:
            moved = [group.compose(move, x) if slot in slots else x for slot, x in enumerate(values)]
            return abs(row.inform(row.call(factor.residual, moved) - row.call(factor.residual, values))).sum()

        moves = group.from_step(np.stack([step, -step])).astype(values[0].dtype)
        return jax.vmap(lambda move: ~(change(move, slots) <= 1e-3 * change(move, slots[:1])))(moves).any()

    return for_each_row(problem, factor, depends)


def with_first_poses_held(problem: Problem) -> Problem:
    xp, variables = namespace(problem), dict(problem.variables)
    for name, group in _bodies(problem).items():
        held, order = ~variables[name].unfixed().any(1), xp.arange(len(variables[name]), dtype=np.int32)
        for factor in problem.factors:
            own = [reader for reader in readers(problem, factor) if reader.name == name]
            if own and measures(problem, factor) is not Measures.SHAPE:
                held |= own[0].any(_depends_on_frame(*jax.lax.stop_gradient((problem, factor)), group))
        observed, count = observed_values(problem)[name], len(order)
        labels = components(problem, name, observed)
        # In each part, the largest key is that of a held pose, or else that of the first.
        keys = xp.where(held, count + 1, count - order)
        variables[name] = variables[name].holding(
            observed & (count - order == take(max_at(count, labels, keys), labels))
        )
    return Problem(variables, problem.factors)


def with_angles_wrapped(problem: Problem, values: Values) -> Values:
    """Planar poses get angles from -pi to pi, unless a residual might tell the difference."""
    known = all(measures(problem, factor) for factor in problem.factors)
    return values | {name: x.error(values[name]) for name, x in _bodies(problem).items() if known and x.dof == 3}
