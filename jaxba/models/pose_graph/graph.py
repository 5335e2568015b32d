"""Poses joined by measured motions."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxba.arrays import Array, is_traced, look_up, namespace, pytree, static, where_unmasked
from jaxba.geometry import so3
from jaxba.geometry.groups import GROUPS, Group
from jaxba.models import inputs
from jaxba.models.catalog import Catalog, Ticket, labelled
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.roles import Measures, Role
from jaxba.models.pose_graph.initialization import RotationsFirst
from jaxba.solver.manifolds import ROTATION, Manifold
from jaxba.solver.problem import Factor, Problem, Slot, Variable


@dataclasses.dataclass(frozen=True)
class EdgeError:
    """The error of measured^-1 first^-1 second."""

    group: Group

    def __call__(self, first: Array, second: Array, measured: Array) -> Float[Array, "... dof"]:
        return self.group.error(self.group.between(measured, self.group.between(first, second)))


def _manifold(group: Group) -> Manifold:
    def magnitude(pose: Array) -> Float[Array, "dof"]:
        return jnp.ones(group.dof, pose.dtype).at[group.translation].set(abs(group.split(pose)[1]).max())

    def project(poses: Array) -> Array:
        rotations, *rest = group.split(poses)
        return group.join(ROTATION.project(rotations), *rest)  # type: ignore[misc]

    def difference(pose: Array, start: Array) -> Float[Array, "dof"]:
        return group.error(group.between(start, pose))

    plain = Manifold(group.retract, group.dof, magnitude, difference=difference)
    if group.dof == 3:
        return plain
    return dataclasses.replace(plain, contains=lambda x: so3.is_near_rotation(group.split(x)[0]), project=project)


_MANIFOLDS = {group: _manifold(group) for group in GROUPS.values()}


@pytree
class PoseGraph:
    """Build one with `from_edges` or `jaxba.load`. Poses are world from body, as in g2o: a camera's is the inverse
    of its extrinsics."""

    poses: Float[Array, "poses 3"] | Float[Array, "poses 3 4"]
    edges: Int[Array, "edges 2"]
    measurements: Float[Array, "edges 3"] | Float[Array, "edges 3 4"]
    information: Float[Array, "edges dof"] | Float[Array, "edges dof dof"] | None
    weights: Float[Array, "edges"] | None
    mask: Bool[Array, "edges"] | None
    trusted: Bool[Array, "edges"] | None
    fixed: Bool[Array, "poses"] | None
    prior_index: Int[Array, "priors"] | None
    prior_poses: Float[Array, "priors 3"] | Float[Array, "priors 3 4"] | None
    prior_information: Float[Array, "priors dof"] | Float[Array, "priors dof dof"] | None
    ticket: Ticket | None
    group: Group = static()
    initialize: bool = static()

    @classmethod
    def from_edges(
        cls,
        poses: Array | None,
        edges: Int[Array, "edges 2"],
        measurements: Array,
        *,
        group: str | Group | None = None,
        information: Array | None = None,
        weights: Array | None = None,
        mask: Array | None = None,
        trusted: Array | None = None,
        fixed: Array | None = None,
        prior_index: Array | None = None,
        prior_poses: Array | None = None,
        prior_information: Array | None = None,
        initialize: bool = True,
        catalog: Catalog | Ticket | None = None,
    ) -> "PoseGraph":
        """A graph in which edge (i, j) measures pose j in the axes of pose i.

        Args:
            poses: `[poses, 3]` as (x, y, angle), or `[poses, 3, 4]` or `[poses, 4, 4]`. None chains the edges together.
            edges: `[edges, 2]`.
            measurements: One for each edge, shaped like a pose.
            group: "SE2" or "SE3", as the shapes say, or "Sim3", where a pose is [s R | t].
            information: `[edges, dof]` or `[edges, dof, dof]`, the inverse covariance of (x, y, angle) or of
                (rotation, translation), and then the logarithm of scale. The default is ones.
            weights: `[edges]`, multiplying the loss.
            mask: `[edges]`. A false edge has no effect, whatever it holds.
            trusted: `[edges]`, those that a robust loss does not apply to, such as odometry.
            fixed: `[poses]`. In a connected part with no fixed pose and no prior, the first pose is held.
            prior_index: `[priors]`, the poses that have a prior. Priors are trusted.
            prior_poses: What each should be.
            prior_information: As `information`. Zeros for the rotation make a prior on position alone.
            initialize: Whether `solve` first tries a rotation-first guess, which it keeps if the cost is lower.

        Example:
            edges = [[0, 1], [1, 2], [2, 3], [3, 0]]
            motions = np.tile([1, 0, np.pi / 2], (4, 1))  # one step ahead and a left turn, around a square
            graph = jaxba.PoseGraph.from_edges(None, edges, motions)
            assert np.allclose(graph.poses[2, :2], [1, 1])
        """
        measurements = inputs.floats(measurements)
        name = group.name if isinstance(group, Group) else group or ("SE2" if measurements.ndim == 2 else "SE3")
        if name.lower() not in GROUPS:
            raise ValueError(f"group must be SE2, SE3 or Sim3; got {name!r}")
        kind = GROUPS[name.lower()]

        def shaped(name: str, x: Any, count: int | str) -> Array:
            return inputs.poses(x, name, count) if kind.dof > 3 else inputs.shaped(name, inputs.floats(x), (count, 3))

        def informed(name: str, x: Any, count: int) -> Array | None:
            shapes = (count, kind.dof), (count, kind.dof, kind.dof)
            return x if x is None else inputs.shaped(name, inputs.floats(x), *shapes)

        edges = inputs.shaped("edges", namespace(edges).asarray(edges), ("edges", 2))
        count, edges = len(edges), inputs.indices("edges", edges.ravel(), "n").reshape(-1, 2)
        measurements = shaped("measurements", measurements, count)
        rows = inputs.row_options((count,), inputs.weights_or_nan(weights, (count,), trusted, fixed), None, mask)
        poses = _chained(kind, edges, measurements, rows["mask"]) if poses is None else shaped("poses", poses, "poses")
        for end in range(2):
            inputs.check_range(f"edges[:, {end}]", edges[:, end], len(poses), rows["mask"])
        if prior_index is not None:
            prior_index = inputs.indices("prior_index", prior_index, "priors")
            inputs.check_range("prior_index", prior_index, len(poses))
            prior_poses = shaped("prior_poses", prior_poses, len(prior_index))
            prior_information = informed("prior_information", prior_information, len(prior_index))
        elif prior_poses is not None:
            raise ValueError("prior_poses needs prior_index")
        information, ticket = informed("information", information, count), labelled(catalog, None, None, 0, 0)
        flags = inputs.booleans("trusted", trusted, (count,)), inputs.booleans("fixed", fixed, (len(poses),))
        per_edge = edges, measurements, information, rows["weights"], rows["mask"]
        return cls(poses, *per_edge, *flags, prior_index, prior_poses, prior_information, ticket, kind, initialize)

    @property
    def catalog(self) -> Catalog:
        """The ids that a file gave the poses, as `image_ids`."""
        return self.ticket.catalog if self.ticket else Catalog()

    def replace(self, **changes: Any) -> "PoseGraph":
        """A copy with some of the constructor's arguments changed."""
        arguments = dict(vars(self))
        arguments["catalog"] = arguments.pop("ticket")
        return PoseGraph.from_edges(**arguments | changes)

    def residuals(self) -> Float[Array, "edges dof"]:
        """Each edge's error, before its information. Masked edges give zeros."""
        ends = (look_up(self.poses, self.edges[:, i]) for i in range(2))
        return where_unmasked(self.mask, EdgeError(self.group), (*ends, self.measurements), [self.group.identity()] * 3)

    def to_problem(self, fixed: Fixed | None = None) -> Problem:
        """The graph as a variable "poses" and one factor. Priors are edges from one more pose, the fixed identity."""
        xp, count, dtype = namespace(dataclasses.replace(self, ticket=None), fixed), len(self.poses), self.poses.dtype
        if fixed and fixed.rotations:
            raise ValueError("Fixed(rotations=True) is for scenes")
        held = (fixed or Fixed()).whole_values("poses", count)
        is_fixed = xp.zeros(count, bool) | held.get("fixed", False) | (False if self.fixed is None else self.fixed)
        poses, edges, measured, information = self.poses, self.edges, self.measurements, self.information
        weights, mask, trusted = self.weights, self.mask, self.trusted
        if self.prior_index is not None:
            sizes = len(edges), len(self.prior_index)

            def joined(first: Array | None, second: Array | None, defaults: tuple[Any, Any]) -> Array:
                given = zip((first, second), defaults, sizes)
                return xp.concatenate([xp.broadcast_to(d, (n, *np.shape(d))) if x is None else x for x, d, n in given])

            unit = np.eye(self.group.dof, dtype=dtype)
            given = information, self.prior_information
            matrices = (x if x is None or x.ndim == 3 else x[:, None] * unit[None] for x in given)
            information = joined(next(matrices), next(matrices), (unit, unit))
            edges = xp.concatenate([edges, xp.stack([xp.full(sizes[1], count, np.int32), self.prior_index], 1)])
            measured = xp.concatenate([measured, self.prior_poses])
            poses = xp.concatenate([poses, self.group.identity()[None].astype(dtype)])
            is_fixed, trusted = xp.append(is_fixed, True), joined(trusted, None, (False, True))
            weights, mask = joined(weights, None, (dtype.type(1),) * 2), joined(mask, None, (True, True))
        slots = Slot("poses", edges[:, 0]), Slot("poses", edges[:, 1])
        rows: dict[str, Any] = {"weights": weights, "information": information, "mask": mask, "trusted": trusted}
        rows["measures"] = Measures.SHAPE
        initializer = RotationsFirst(self.group) if self.initialize and held.get("axes") != () else None
        factor = Factor(EdgeError(self.group), slots, measured, initializer=initializer, **rows)
        variable = Variable(poses, _MANIFOLDS[self.group], is_fixed, axes=held.get("axes"), role=Role.BODY)
        return Problem({"poses": variable}, (factor,))

    def with_values(self, values: dict[str, Array]) -> "PoseGraph":
        """The graph with the values of a solved `to_problem`."""
        return dataclasses.replace(self, poses=values["poses"][: len(self.poses)])

    def __repr__(self) -> str:
        return f"PoseGraph({self.group.name}, poses={np.shape(self.poses)}, edges={np.shape(self.edges)})"


def _chained(group: Group, edges: Int[Array, "edges 2"], measurements: Array, mask: Array | None) -> Array:
    """Poses along a spanning tree of the shortest jumps, which is the odometry where there is one."""
    from scipy.sparse import coo_array, csgraph  # which takes a quarter of a second to import

    if is_traced(edges, measurements, mask):
        raise ValueError("under jit, grad or vmap, a pose graph needs starting poses")
    count, kept = int(np.max(edges, initial=-1)) + 1, slice(None) if mask is None else np.asarray(mask)
    edges, measurements = np.asarray(edges)[kept], np.asarray(measurements)[kept]
    inputs.check_range("edges", edges.ravel(), count)
    graph = coo_array((abs(edges[:, 0] - edges[:, 1]), tuple(edges.T)), (count, count))
    tree = csgraph.minimum_spanning_tree(graph)
    roots = np.unique(csgraph.connected_components(tree, directed=False)[1], return_index=True)[1]
    parents = csgraph.dijkstra(tree, False, roots, True, min_only=True)[1] if count else roots

    identity = group.identity().astype(measurements.dtype)
    poses = np.broadcast_to(identity, (count, *group.shape)).copy()
    for (parent, child), motions in (
        (edges.T, measurements),
        (edges.T[::-1], group.between(measurements, identity[None])),
    ):
        poses[child[parents[child] == parent]] = motions[parents[child] == parent]
    while (parents >= 0).any():  # each round doubles the length of chain that has been composed
        below = parents >= 0
        poses[below], parents[below] = group.compose(poses[parents[below]], poses[below]), parents[parents[below]]
    return poses
