"""Measures which similarities of each part are free: those that change no fixed value and no residual.

An infinitesimal similarity has seven numbers: a shift, a turn about the origin, and a growth of scale. Each fixed axis
and each residual that depends on the frame gives one linear condition on them, and the freedom is the null space.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, max_at, namespace, outer, positive, pytree, repeat, static, stop_gradient, where
from jaxba.geometry import se3, so3
from jaxba.geometry.similarity import Similarity
from jaxba.models.gauge.parts import Parts, largest_read
from jaxba.models.gauge.roles import DECLARED, Measures, Role, by_role, measures, moved, scene_names, slot_roles
from jaxba.solver.backend.fusion import unfused
from jaxba.solver.backend.inverses import invert_small
from jaxba.solver.problem import Factor, Problem
from jaxba.solver.rows import Row, for_each_row, readers

# The camera that each value or row belongs to, and its conditions. None is longer than 1.
Conditions = tuple[Int[Array, "*n"], Float[Array, "*n k 7"]]
_TIE_BREAKS = np.array([[0, 1e-3, 2e-3]], np.float32)


@pytree
class Freedom:
    shift: Float[Array, "parts 3 3"]  # projects onto the free directions
    turn: Float[Array, "parts 3 3"]  # projects onto the free axes
    scale: Bool[Array, "parts"]
    compensation: Float[Array, "parts 3 4"] | None  # the shift that must go with a turn and a growth, as about a pivot

    @property
    def dimension(self) -> Float[Array, "parts"]:
        return (self.shift + self.turn).trace(0, 1, 2).round() + self.scale


def frame_dependent(problem: Problem) -> list[Factor]:
    """The factors that may depend on the world's frame."""
    return [factor for factor in problem.factors if measures(problem, factor) not in DECLARED]


def informed_residual(factor: Factor, row: Row, values: list[Array]) -> Float[Array, "k"]:
    """At most seven numbers that change if the residual does in a way that counts, however little it is weighted."""
    residual = row.inform(row.call(factor.residual, values))
    if row.information is not None:
        residual /= positive(row.information if row.information.ndim == 1 else row.information.diagonal())
    mixture = np.random.default_rng(0).normal(size=(7, len(residual))).astype(residual.dtype)
    return residual if len(residual) <= 7 else mixture @ residual


class Response(NamedTuple):
    """How the rows of a factor respond to a small similarity."""

    conditions: Float[Array, "*rows k 7"]
    size: Float[Array, "*rows"]  # what they were divided by: the response to moving one slot at a time
    residual: Float[Array, "*rows k"]


def response(problem: Problem, factor: Factor, length: Float[Array, ""]) -> Response:
    """A shift is measured in units of `length`, the size of the coordinates."""

    def nudged(role: Role, values: Array, steps: Float[Array, "slots 7"]) -> Array:
        turns = so3.hat(steps[:, 3:6])
        return moved(role, values, Similarity(1 + steps[:, 6], so3.identity(turns) + turns, length * steps[:, :3]))

    def of_row(row: Row, values: list[Array]) -> Any:
        def residual(steps: Float[Array, "slots 7"]) -> tuple[Array, ...]:
            return (informed_residual(factor, row, by_role(nudged, slot_roles(problem, factor), values, steps)),) * 2

        by_slot, value = jax.jacrev(residual, has_aux=True)(jnp.zeros((len(values), 7), length.dtype))
        size = abs(jax.lax.stop_gradient(by_slot)).sum((1, 2)).max()
        conditions = by_slot.sum(1) / positive(size)
        return Response(where(abs(conditions).max(1) > 100 * jnp.finfo(size.dtype).eps, conditions, 0), size, value)

    return for_each_row(problem, factor, of_row)


def _row_cameras(problem: Problem, factor: Factor, parts: Parts) -> Int[Array, "*rows"]:
    """A camera of each active row's part. Several parts may share a mount, so one decides only where it is alone."""
    tables = {name: x for name, x in parts.cameras.items() if problem.variables[name].role is not Role.MOUNT}
    return largest_read(problem, factor, tables if any(x.variable in tables for x in factor.slots) else parts.cameras)


def _motions(values: Array, is_camera: bool, length: Float[Array, ""]) -> tuple[Array, Float[Array, "n dof 1"]]:
    """How a small similarity moves each axis of a step, `[n, dof, 7]`, in the units that are given beside it."""
    xp, places = namespace(values, length), (se3.center(values) if is_camera else values)[:, None]
    axes = values[..., :3] if is_camera else xp.broadcast_to(np.eye(3, dtype=values.dtype), (len(values), 3, 3))
    rows = xp.concatenate([length * axes, xp.cross(places, axes), (places * axes).sum(2, keepdims=True)], 2)
    units = xp.broadcast_to(length + abs(stop_gradient(places)).sum(2, keepdims=True), (len(values), 3, 1))
    if not is_camera:
        return rows / units, units
    turns = xp.pad(axes, ((0, 0), (0, 0), (3, 1)))
    return xp.concatenate([turns, rows / units], 1), xp.concatenate([xp.ones_like(units), units], 1)


def _fixed_conditions(problem: Problem, parts: Parts, length: Float[Array, ""]) -> Iterator[Conditions]:
    for name, variable in problem.variables.items():
        if variable.role in (Role.CAMERA, Role.POINT) and (variable.fixed is not None or variable.axes is not None):
            rows = _motions(variable.values, variable.role is Role.CAMERA, length)[0]
            yield parts.cameras[name], where(variable.held(), rows, 0)


def _upright_conditions(problem: Problem, parts: Parts, length: Float[Array, ""]) -> Iterator[Conditions]:
    """Gravity leaves only the turn about itself."""
    for factor in (x for x in problem.factors if measures(problem, x) is Measures.ACCELERATION):
        xp, gravity = namespace(factor, length), stop_gradient(factor.parameters).astype(length.dtype)
        rows = xp.pad(so3.hat(gravity / xp.sqrt(positive((gravity**2).sum()))), ((0, 0), (3, 1)))
        yield _row_cameras(problem, factor, parts), where(factor.active(), rows[None], 0)


def _lengths(problem: Problem, parts: Parts) -> Iterator[tuple[Int[Array, "*n"], Bool[Array, "*n"]]]:
    """The rows and values that set the scale and nothing else, beside their cameras."""
    names = scene_names(problem)
    for factor in problem.factors:
        cameras = _row_cameras(problem, factor, parts)
        if measures(problem, factor) in (Measures.LENGTH, Measures.ACCELERATION):
            yield cameras, factor.active() if factor.has_length is None else factor.has_length
        for reader in (x for x in readers(problem, factor) if x.name == names.get(Role.MOUNT)):
            # The offset of a mount cannot follow the scale if it is fixed, or if several parts would each want one.
            mounts = problem.variables[reader.name]
            rigid = mounts.held()[:, 3:].any(1) | (parts.leads.sum() > 1)
            yield cameras, reader.read(rigid & (mounts.values[..., 3] != 0).any(1)) & factor.active()
    if (name := names.get(Role.INVERSE_DEPTH)) and (
        (depths := problem.variables[name]).fixed is not None or not depths.width
    ):
        yield parts.cameras[name], depths.held()[:, 0]


def _null_projector(gram: Float[Array, "parts 3 3"], noise: Float[Array, "parts"]) -> Float[Array, "parts 3 3"]:
    """Takes out one direction of the range after another. Unlike eigenvectors, that has a derivative at any rank."""
    floor = noise + 30 * jnp.finfo(gram.dtype).eps * gram.trace(0, 1, 2)

    def deflate(projector: Array) -> Array:
        rest = projector @ gram @ projector
        diagonal = rest.diagonal(0, 1, 2)
        column = where(np.arange(3)[None] == diagonal.argmax(1, keepdims=True), rest, 0).sum(1)
        column = where(diagonal.max(1) > floor, column / positive(diagonal.max(1, keepdims=True)), 0)
        return projector - outer(column) / positive((column**2).sum(1))[:, None, None]

    return repeat(3, deflate, namespace(gram).broadcast_to(so3.identity(gram), gram.shape))


def freedom(problem: Problem, parts: Parts, length: Float[Array, ""]) -> tuple[Freedom, list[Response]]:
    """Also the responses of the factors that may depend on the frame."""
    count, dtype = len(parts.labels), length.dtype
    lengths = (parts.total_of(cameras, x.astype(np.int32)) for cameras, x in _lengths(problem, parts))
    scale = sum(lengths, np.zeros(count, np.int32)) == 0
    responses = [response(problem, factor, length) for factor in frame_dependent(problem)]
    cameras = (_row_cameras(problem, factor, parts) for factor in frame_dependent(problem))
    conditions = [*zip(cameras, (x.conditions for x in responses)), *_fixed_conditions(problem, parts, length)]
    conditions += _upright_conditions(problem, parts, length)
    if not conditions:
        everything = namespace(length).broadcast_to(np.eye(3, dtype=dtype), (count, 3, 3))
        return Freedom(everything, everything, scale, None), []

    rows = sum(parts.total_of(i, (x != 0).any((-2, -1)).astype(dtype)) for i, x in conditions)
    noise = (30 * jnp.finfo(dtype).eps) ** 2 * rows
    gram: Array = sum(parts.total_of(i, outer(x).sum(-3)[..., :3, :]) for i, x in conditions)
    shift = _null_projector(gram[..., :3], noise)
    compensation = (shift - invert_small(gram[..., :3] + shift)) @ gram[..., 3:]
    # From the rows and not from their sums, in which a short baseline would be lost to rounding.
    rest = [(i, x[..., 3:] + so3.multiply(x[..., :3], parts.at(i, compensation))) for i, x in conditions]
    gram = sum(parts.total_of(i, outer(x).sum(-3)) for i, x in rest)
    turn = _null_projector(gram[:, :3, :3], noise)
    return Freedom(shift, turn, scale & (gram[:, 3, 3] <= noise), length * compensation), responses


def redundant_axes(parts: Parts, poses: Float[Array, "cameras 3 4"], free: Freedom) -> Bool[Array, "cameras 6"]:
    """Axes of the cameras' steps that use up exactly the freedom if they are held."""
    xp, count, rotations = namespace(poses), len(poses), poses[..., :3]

    def nearest_axes(projector: Float[Array, "parts 3 3"]) -> Bool[Array, "cameras 3"]:
        shares = (rotations @ projector * rotations).sum(2) - _TIE_BREAKS
        ranks = (shares[:, None] > shares[..., None]).sum(2)
        return parts.leads[:, None] & (ranks < xp.round(shares.sum(1, keepdims=True)))

    # Scale is held where a change of it would move a camera the most.
    shifts = nearest_axes(free.shift)
    speeds = se3.center(poses) + (0 if free.compensation is None else parts.to_cameras(free.compensation[..., 3]))
    levers = abs(so3.apply(rotations, speeds - parts.to_cameras(so3.apply(free.shift, speeds))))
    levers = where((parts.observed & parts.to_cameras(free.scale))[:, None] & ~shifts, levers, 0)
    longest = parts.to_cameras(max_at(count, parts.labels, levers.max(1)))[:, None]
    places = xp.arange(3 * count).reshape(count, 3)
    candidates = xp.where((levers == longest) & (longest > 0), places, -1).max(1)
    scales = places == parts.to_cameras(max_at(count, parts.labels, candidates))[:, None]
    return xp.concatenate([nearest_axes(free.turn), shifts | scales], 1)


@pytree
class Regauging:
    """The solver's `Gauge`, for cameras."""

    parts: Parts
    free: Freedom
    length: Float[Array, ""]
    variable: str = static()

    def canceller(
        self, poses: Float[Array, "cameras 3 4"], redundant: Bool[Array, "cameras 6"]
    ) -> Callable[..., Array]:
        parts, free, (rows, units) = self.parts, self.free, _motions(poses, True, self.length)
        shifts, turns, growth = jnp.split(rows, [3, 6], 2)
        others = jnp.concatenate([turns, growth], 2)
        if free.compensation is not None:
            others += so3.multiply(shifts, parts.to_cameras(free.compensation / self.length))
        shift, turn, scale = map(parts.to_cameras, (free.shift, free.turn, free.scale))
        allowed = so3.multiply(shifts, shift), so3.multiply(others[..., :3], turn), where(scale, others[..., 3:], 0)
        rows = jnp.concatenate(allowed, 2)
        held = where(redundant, rows, 0)
        ridge = 10 * jnp.finfo(np.float32).eps * np.eye(7, dtype=rows.dtype)[None]
        weights = so3.multiply(held / units, parts.to_cameras(invert_small(parts.total(outer(held).sum(1)) + ridge)))
        moves, weights = unfused((rows * units, weights))

        def cancel(steps: Float[Array, "cameras 6"]) -> Float[Array, "cameras 6"]:
            return steps - so3.apply(moves, parts.to_cameras(parts.total(so3.apply(weights.mT, steps))))

        return cancel
