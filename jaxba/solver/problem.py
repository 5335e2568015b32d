"""Variables and factors: what a least-squares problem is made of."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from jaxba.arrays import Array, Values, namespace, pytree, renewing_constants, static, where
from jaxba.geometry.losses import Loss
from jaxba.solver.manifolds import EUCLIDEAN, Anchors, Manifold


@pytree
class Variable:
    """A stack of unknowns of one kind, such as all poses.

    Attributes:
        values: The starting values, one per entry of the first axis.
        manifold: How a step moves a value.
        fixed: The values to hold, `[n]`. Where a step has the value's shape, `[n, dof]` holds single numbers.
        eliminate: Whether the Schur complement removes these unknowns. Set it on the numerous, small kind: points.
        axes: The axes of the step to solve for; all by default. The others cost nothing, and `()` holds everything.
        role: A `Role`: what the values are in the world. Variables with roles get the gauge rule and the steps of the
            built-in models. Without one, they are solved as they are given.
        anchors: What the steps of an eliminated variable are relative to. `Role.POINT` fills it in.
    """

    values: Float[Array, "n ..."]
    manifold: Manifold = static(default=EUCLIDEAN)
    fixed: Bool[Array, "n ..."] | None = None
    eliminate: bool = static(default=False)
    axes: tuple[int, ...] | None = static(default=None)
    anchors: Anchors | None = None
    role: enum.Enum | None = static(default=None)

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def dof(self) -> int:
        return self.manifold.dof or math.prod(self.values.shape[1:])

    @property
    def free_axes(self) -> tuple[int, ...]:
        return tuple(range(self.dof)) if self.axes is None else self.axes

    @property
    def width(self) -> int:
        """The number of unknowns per value."""
        return len(self.free_axes)

    def select_axes(self, x: Array) -> Array:
        """`[..., dof]` to `[..., width]`."""
        return x if self.axes is None else x[..., np.array(self.axes, int)]

    def spread_axes(self, x: Array) -> Array:
        """`[..., width]` to `[..., dof]`, with zeros for the held axes."""
        if self.axes is None:
            return x
        zero = namespace(x).zeros(x.shape[:-1], x.dtype)
        return namespace(x).stack([x[..., self.axes.index(i)] if i in self.axes else zero for i in range(self.dof)], -1)

    def unfixed(self) -> Bool[Array, "n width"]:
        xp = namespace(self.values, self.fixed)
        fixed = xp.zeros(len(self), bool) if self.fixed is None else self.fixed
        return ~self.select_axes(xp.broadcast_to(fixed if fixed.ndim == 2 else fixed[:, None], (len(self), self.dof)))

    def held(self) -> Bool[Array, "n dof"]:
        """The axes that `fixed` or `axes` keep still."""
        return ~self.spread_axes(self.unfixed())

    def holding(self, more: Bool[Array, "n ..."]) -> "Variable":
        """The variable with more values, or more axes of them, fixed."""
        if self.fixed is None:
            return dataclasses.replace(self, fixed=more)
        narrow, wide = sorted((self.fixed, more), key=np.ndim)
        return dataclasses.replace(self, fixed=where(narrow, True, wide))

    def magnitudes(self, values: Float[Array, "n ..."]) -> Float[Array, "n width"]:
        if self.anchors or not self.manifold.magnitude:
            return jnp.ones((len(self), self.width), values.dtype)
        return self.select_axes(jax.vmap(self.manifold.magnitude)(values).reshape(len(self), self.dof))

    def retract_one(self, value: Array, step: Float[Array, "width"]) -> Array:
        if not self.width:
            return value
        step = self.spread_axes(step)
        # Under jit, the retraction and its derivatives are traced once for all the kernels that use them.
        with renewing_constants():
            moved = jax.jit(self.manifold.retract)(value, step if self.manifold.dof else step.reshape(value.shape))
        return moved.astype(value.dtype)

    def retract(self, values: Array, steps: Float[Array, "n width"]) -> Array:
        return jax.vmap(self.retract_one)(values, steps)

    def choose(self, free: Bool[Array, "n width"], moved: Array, held: Array) -> Array:
        """Takes from `moved` the values, or the single numbers, that have a free axis."""
        if self.manifold.dof:
            return where(free.any(1), moved, held)
        return namespace(free, moved, held).where(self.spread_axes(free).reshape(held.shape), moved, held)


@pytree
class Slot:
    """One argument of a residual: which variable it reads, and which of its values.

    `index` is `[rows]`. In a factor with groups it is `[groups]`, unless the variable is the eliminated one.
    """

    variable: str = static()
    index: Int[Array, "..."]


@pytree
class Factor:
    """One residual function over many rows. The cost is 1/2 sum of weight * loss(r^T information r).

    Rows that share all their non-eliminated variables, such as the observations of one image, should form a group.
    That is several times faster. Either give `groups`, or set `grid` and shape the rows as `[groups, n]`.

    Attributes:
        residual: `residual(*values, data, parameters)` gives `[m]` for one row: first one value per slot, then the
            row's data and the parameters, each left out if it is None. Write it with plain `jax.numpy`.
        slots: The variables that the residual reads. At most one is the eliminated variable.
        data: Arrays with a leading `[rows]` axis, in any pytree.
        parameters: Arrays shared by all rows, in any pytree. Pass learned values here.
        weights: `[rows]`, outside the loss.
        information: `[rows, m]` or `[rows, m, m]`, inside the loss.
        mask: `[rows]`. A false row has no effect, whatever it holds.
        loss: The robust loss. By default, that of `solve`.
        groups: `[rows]`, the group of each row.
        grid: Whether `[rows]` is `[groups, n]`. The eliminated slot's index is then `[groups]` as well, and index b
            stands for values b n to (b + 1) n.
        depth: A function with the residual's arguments that is positive in front of the camera.
            No step gains by making it negative.
        prior: Whether it is a prior. Such rows stay out of `rms_error`, and make "auto" end in float64, because they
            hold directions that the other rows leave all but free.
        stiff: Whether its rows tie values together far more tightly than others do, as inertial readings do. "auto"
            then starts with a direct solver, in float64.
        trusted: `[rows]`. The robust loss does not apply to a true row.
        measures: A `Measures`: what the residual says about the world. If it is None, the gauge rule finds that out
            from the residual's derivatives.
        has_length: `[rows]`. With `Measures.LENGTH`, the rows that do measure one. By default all do.
        initializer: `initializer(problem, solve_linear)` proposes starting values, which the solve takes if they cost
            less. It gets a `Problem` of this factor alone, and a function that minimises linear ones on the same slots.
    """

    residual: Callable[..., Array] = static()
    slots: tuple[Slot, ...]
    data: PyTree = None
    parameters: PyTree = None
    weights: Float[Array, "*rows"] | None = None
    information: Float[Array, "*rows m"] | Float[Array, "*rows m m"] | None = None
    mask: Bool[Array, "*rows"] | None = None
    loss: Loss | None = None
    groups: Int[Array, "rows"] | None = None
    grid: bool = static(default=False)
    depth: Callable[..., Array] | None = static(default=None)
    prior: bool = static(default=False)
    trusted: Bool[Array, "*rows"] | None = None
    measures: enum.Enum | None = static(default=None)
    has_length: Bool[Array, "*rows"] | None = None
    initializer: Callable[..., Values] | None = static(default=None)
    stiff: bool = static(default=False)

    @property
    def per_row(self) -> dict[str, Any]:
        """The fields that have an entry for each row, apart from the slots."""
        names = "data", "weights", "information", "mask", "trusted", "has_length", "groups"
        return {name: getattr(self, name) for name in names}

    @property
    def row_shape(self) -> tuple[int, ...]:
        if self.grid:
            return jax.tree.leaves((self.data, self.weights, self.mask))[0].shape[:2]
        return (self.slots[0].index if self.groups is None else self.groups).shape

    def unmasked(self) -> Bool[Array, "*rows"]:
        return namespace(self).ones(self.row_shape, bool) if self.mask is None else self.mask

    def active(self) -> Bool[Array, "*rows"]:
        """The rows that can pull on their variables."""
        active = self.unmasked() if self.weights is None else self.unmasked() & (self.weights > 0)
        if self.information is None:
            return active
        return active & (self.information != 0).reshape(
            *active.shape, math.prod(self.information.shape[active.ndim :])
        ).any(-1)


@pytree
class Problem:
    """Named variables and the factors over them. `solve` returns it with the values replaced.

    Example:
        slots = (jaxba.Slot("x", np.array([0, 0])),)  # two rows, which read the same value
        factor = jaxba.Factor(lambda x, measured: x - measured, slots, data=np.array([[1.0], [3.0]]))
        problem = jaxba.Problem({"x": jaxba.Variable(np.zeros((1, 1)))}, (factor,))
        assert np.allclose(jaxba.solve(problem).solution.values["x"], 2, atol=1e-3)
    """

    variables: dict[str, Variable]
    factors: tuple[Factor, ...]

    @property
    def values(self) -> dict[str, Float[Array, "n ..."]]:
        """The values of each variable, by name."""
        return {name: variable.values for name, variable in self.variables.items()}

    @property
    def eliminated(self) -> str | None:
        return next((name for name, variable in self.variables.items() if variable.eliminate), None)

    def with_values(self, values: Values) -> "Problem":
        """A copy with the values of these variables replaced."""
        return dataclasses.replace(self, variables=with_values(self.variables, values))

    def eliminated_slot(self, factor: Factor) -> Slot | None:
        return next((slot for slot in factor.slots if slot.variable == self.eliminated), None)

    def blocks_read(self, factor: Factor) -> int:
        """How many blocks of the eliminated variable a grid chooses from: 1 for tracks, and 0 if it reads none."""
        slot = self.eliminated_slot(factor)
        return len(self.variables[slot.variable]) // max(factor.row_shape[1], 1) if factor.grid and slot else 0

    def group_count(self, factor: Factor) -> int:
        return next(len(slot.index) for slot in factor.slots if slot.variable != self.eliminated)


def with_values(variables: dict[str, Variable], values: Values) -> dict[str, Variable]:
    return variables | {name: dataclasses.replace(variables[name], values=x) for name, x in values.items()}


def projected(variables: dict[str, Variable], values: Values) -> Values:
    """The values, exactly on their manifolds."""
    return {name: project(x) if (project := variables[name].manifold.project) else x for name, x in values.items()}
