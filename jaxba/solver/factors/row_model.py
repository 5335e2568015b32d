"""The derivatives of one row, in plain array style. Both kinds of linearised factor run them over all rows."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxba.arrays import Array, positive
from jaxba.solver.manifolds import DepthDamping
from jaxba.solver.problem import Variable
from jaxba.solver.rows import Row


@dataclasses.dataclass(frozen=True)
class RowModel:
    """One row's residual as a function of a step of its variables: the c reduced axes, then the e eliminated ones.

    A `curvature` of None gives the Gauss-Newton Hessian J^T M J, where M is the information times the loss's slope.
    A number adds that share of what the true Hessian has besides.
    """

    function: Callable[..., Array]
    depth: Callable[..., Array] | None
    variables: list[Variable]
    values: list[Array]
    row: Row
    depth_damping: DepthDamping | None = None  # see `Anchors.depth_damping`
    sideways_column: int = 0  # of the Jacobian, which scales that damping

    @property
    def ranges(self) -> list[slice]:
        return step_ranges(self.variables)

    @property
    def reduced_size(self) -> int:
        return sum(variable.width for variable in self.variables if not variable.eliminate)

    @property
    def zero(self) -> Float[Array, "c+e"]:
        return jnp.zeros(sum(variable.width for variable in self.variables), self.values[0].dtype)

    def moved_values(self, step: Float[Array, "c+e"]) -> list[Array]:
        return [v.retract_one(x, step[axes]) for v, x, axes in zip(self.variables, self.values, self.ranges)]

    def moved(self, step: Float[Array, "c+e"]) -> Float[Array, "m"]:
        return self.row.call(self.function, self.moved_values(step))

    def cost(self, step: Float[Array, "c+e"]) -> Float[Array, ""]:
        residual = self.moved(step)
        return self.row.cost(residual @ self.row.inform(residual))

    @functools.cached_property
    def residual(self) -> Float[Array, "m"]:
        return self.row.call(self.function, self.values)

    @functools.cached_property
    def jacobian(self) -> Float[Array, "m c+e"]:
        return jax.jacfwd(self.moved)(self.zero)

    @functools.cached_property
    def slope(self) -> Float[Array, ""]:
        return 2 * jax.grad(self.row.cost)(self.residual @ self.row.inform(self.residual))

    def weigh(self, x: Float[Array, "m ..."]) -> Float[Array, "m ..."]:
        """M x."""
        return self.slope * self.row.inform(x)

    @functools.cached_property
    def _flatness(self) -> Float[Array, ""]:
        squared = self.residual @ self.row.inform(self.residual)
        whole = jnp.minimum(-4 * jax.grad(jax.grad(self.row.cost))(squared), self.slope / positive(squared))
        return jnp.where(whole > 0, whole, 0)

    def weigh_change(self, x: Float[Array, "m ..."]) -> Float[Array, "m ..."]:
        """M x, for the Hessian.

        Along the residual itself a robust loss curves less than M says, so steps fall short (Triggs et al., 2000). The
        share `flattening` of that difference is taken off, as far as it leaves the curvature positive.
        """
        if self.row.flattening is None:
            return self.weigh(x)
        pull = self.row.inform(self.residual)
        return self.weigh(x) - jnp.tensordot(pull, self.row.flattening * self._flatness * (pull @ x), 0)

    def gradient(self) -> Float[Array, "c+e"]:
        return jax.vjp(self.moved, self.zero)[1](self.weigh(self.residual))[0]

    def gradient_for(self, values: list[Array]) -> Float[Array, "c+e"]:
        """The gradient with this model's Jacobian and weight, but the residual at other values."""
        there = self.row.call(self.function, values)
        if self.row.flattening is None:
            weighted = self.weigh(there)
        else:
            weighted = self.weigh(self.residual) + self.weigh_change(there - self.residual)
        return jax.vjp(self.moved, self.zero)[1](weighted)[0]

    def _moved_depth(self, step: Float[Array, "c+e"]) -> Float[Array, "1"]:
        return self.row.call(self.depth, self.moved_values(step))[:1]  # type: ignore[arg-type]

    @functools.cached_property
    def _depth_stiffness(self) -> Float[Array, ""]:
        """One column of the Jacobian tells how much the row knows about its point: that of a sideways step."""
        assert self.depth_damping is not None
        column = self.jacobian[:, self.sideways_column]
        nearness = 1 / self._moved_depth(self.zero)[0]  # a projection has this already
        return (column @ self.weigh(column)) * (self.depth_damping[0] + self.depth_damping[1] * nearness**2)

    def _model(self, step: Float[Array, "c+e"]) -> Float[Array, "M"]:
        """What the Gauss-Newton Hessian is made of: the residual, then the depth if that is damped."""
        moved = self.moved(step)
        return moved if self.depth_damping is None else jnp.concatenate([moved, self._moved_depth(step)])

    def weigh_model(self, x: Float[Array, "M ..."]) -> Float[Array, "M ..."]:
        if self.depth_damping is None:
            return self.weigh_change(x)
        return jnp.concatenate([self.weigh_change(x[:-1]), self._depth_stiffness * x[-1:]])

    @functools.cached_property
    def model_jacobian(self) -> Float[Array, "M c+e"]:
        if self.depth_damping is None:
            return self.jacobian
        return jnp.concatenate([self.jacobian, jax.jacfwd(self._moved_depth)(self.zero)])

    def hessian_times(self, step: Float[Array, "c+e"], curvature: Array | None) -> Float[Array, "c+e"]:
        """The product without the Jacobian, which takes fewer operations than to load it would."""
        change = jax.jvp(self._model, (self.zero,), (step,))[1]
        product = jax.vjp(self._model, self.zero)[1](self.weigh_model(change))[0]
        if curvature is None:
            return product
        return product + curvature * (jax.jvp(jax.grad(self.cost), (self.zero,), (step,))[1] - product)

    def first_terms(self, make_axes: Callable[[], Any] | None, curvature: Array | None) -> Float[Array, "terms"]:
        """The gradient and the Gauss-Newton diagonal of the reduced axes, then the gradient and the Hessian's lower
        triangle for the eliminated ones, along any axes given. With `curvature`, their diagonal follows.
        With axes and a depth, the last term is the depth's relative change along the last axis, times the diagonal.
        """
        c, size, m = self.reduced_size, len(self.zero), len(self.residual)
        axes = jnp.array(make_axes()) if make_axes else jnp.eye(size - c, dtype=self.zero.dtype)
        jacobian = jnp.concatenate([self.model_jacobian[:, :c], self.model_jacobian[:, c:] @ axes.T], 1)
        weighted = self.weigh_model(jacobian)
        block = jacobian[:, c:].T @ weighted[:, c:]
        steps = jnp.pad(axes, ((0, 0), (c, 0)))
        if curvature is not None and block.size:
            block = steps @ jax.vmap(lambda step: self.hessian_times(step, curvature))(steps).T
        gradient, diagonal = self.weigh(self.residual) @ jacobian[:m], (jacobian * weighted)[:m].sum(0)
        triangle = [block[i, : i + 1] for i in range(len(block))]
        terms = [gradient[:c], diagonal[:c], gradient[c:], *triangle, diagonal[size if curvature is None else c :]]
        if make_axes and self.depth:
            depth, change = jax.jvp(self._moved_depth, (self.zero,), (steps[-1],))
            terms += [diagonal[-1:] * change / depth, diagonal[-1:]]
        return jnp.concatenate(terms)

    def coupling(self, root: Float[Array, "e e"]) -> Float[Array, "c e"]:
        """E, such that the row's share of W C^-1 W^T is E E^T, where C^-1 = root^T root."""
        c, jacobian = self.reduced_size, self.model_jacobian
        return jacobian[:, :c].T @ self.weigh_model(jacobian[:, c:] @ root.T)

    def block_middle(self, root: Float[Array, "e e"] | None) -> Float[Array, "M+1 M"]:
        """N, such that J^T N J is the row's reduced block, less its own E E^T if `root` is given.

        Below it is the diagonal that N has without that, which tells the size of its rounding.
        """
        if root is not None and self.depth_damping is not None:  # a preconditioner does as well without
            return dataclasses.replace(self, depth_damping=None).block_middle(root)
        c, jacobian = self.reduced_size, self.model_jacobian
        middle = self.weigh_model(jnp.eye(len(jacobian), dtype=self.zero.dtype))
        sizes = jnp.stack([middle[k, k] for k in range(len(middle))])
        if root is not None:
            absorbed = self.weigh_model(jacobian[:, c:] @ root.T)
            middle -= absorbed @ absorbed.T
        return jnp.concatenate([jnp.triu(middle), sizes[None]])

    def block_weight(self, root: Float[Array, "e e"] | None) -> Float[Array, "M M"]:
        """U, with U^T U = N."""
        return upper_root(self.block_middle(root))

    def block_root(self, weight: Float[Array, "M M"]) -> Float[Array, "M c"]:
        """U J."""
        return weight @ self.model_jacobian[: len(weight), : self.reduced_size]


def step_ranges(variables: list[Variable]) -> list[slice]:
    """Where each slot's axes lie in a row's step."""
    order = sorted(range(len(variables)), key=lambda slot: variables[slot].eliminate)
    ends = dict(zip(order, itertools.accumulate(variables[slot].width for slot in order)))
    return [slice(ends[slot] - variable.width, ends[slot]) for slot, variable in enumerate(variables)]


def upper_root(middle: Float[Array, "m+1 m"]) -> Float[Array, "m m"]:
    """The Cholesky factor of `block_middle`, which is positive semidefinite but for rounding."""
    matrix, sizes = middle[:-1], middle[-1]
    size, eps = len(matrix), jnp.finfo(matrix.dtype).eps
    rows = []
    for k in range(size):
        least = size * eps * abs(sizes[k]) + jnp.finfo(matrix.dtype).tiny
        row = jnp.concatenate([jnp.zeros(k, matrix.dtype), matrix[k, k:]])
        rows.append(row * jax.lax.rsqrt(jnp.maximum(abs(matrix[k, k]), least)))
        matrix = matrix - jnp.outer(rows[-1], rows[-1])
    return jnp.stack(rows)
