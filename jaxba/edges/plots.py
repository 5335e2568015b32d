"""Figures of a solve, for reports and notebooks. Each function returns a matplotlib `Figure`."""

import sys
from typing import Any

import numpy as np

from jaxba.geometry import se3, so3
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.scene import Scene
from jaxba.models.workflows.diagnostics import diagnose
from jaxba.solver.result import Result

__all__ = ["convergence", "errors", "image_errors", "trajectories", "view"]

_MOST_POINTS = 30_000
_BEFORE, _AFTER, _CAMERAS = "#b0b0b0", "#1f6fb4", "#d62728"


def require_matplotlib() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError('plots and reports need matplotlib: in a checkout, pip install ".[plot]"') from None
    if "IPython" in sys.modules:  # a notebook shows a figure only once its backend is loaded
        from matplotlib import pyplot

        pyplot.switch_backend(pyplot.get_backend())
    return Figure


def _figure(columns: int = 1, height: float = 3.2) -> tuple[Any, Any]:
    figure = require_matplotlib()(figsize=(5.2 * columns, height), layout="constrained")
    return figure, figure.subplots(1, columns)


def convergence(result: Result[Any]) -> Any:
    """The cost after each iteration."""
    figure, axes = _figure()
    costs = np.asarray(result.history.cost)[: int(result.iterations) + 1]
    axes.plot(costs, ".-", color=_AFTER)
    axes.set(xlabel="iteration", ylabel="cost", yscale="log" if costs.max() > 10 * costs.min() > 0 else "linear")
    axes.xaxis.get_major_locator().set_params(integer=True)
    return figure


def errors(before: Scene, after: Scene) -> Any:
    """Histograms of the observations' pixel errors."""
    figure, axes = _figure()
    lengths = [np.clip(x[np.isfinite(x)], 1e-3, 1e4) for x in (diagnose(scene).errors for scene in (before, after))]
    bins = np.geomspace(1e-3, max(1, *(x.max(initial=0) for x in lengths)), 70)
    axes.stairs(np.histogram(lengths[0], bins)[0], bins, fill=True, color=_BEFORE, label="before")
    axes.stairs(np.histogram(lengths[1], bins)[0], bins, color=_AFTER, linewidth=1.5, label="after")
    axes.set(xscale="log", xlabel="pixel error", ylabel="observations")
    axes.legend()
    return figure


def image_errors(before: Scene, after: Scene) -> Any:
    """Each image's mean pixel error."""
    figure, axes = _figure()
    for scene, color, label in ((before, _BEFORE, "before"), (after, _AFTER, "after")):
        axes.plot(diagnose(scene).image_errors, "o", color=color, label=label, markersize=6 if scene is before else 3)
    axes.set(xlabel="image", ylabel="mean pixel error", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend()
    return figure


def view(scene: Scene) -> Any:
    """Cameras and points from above and from behind the mean camera. The farthest points are left out."""
    diagnosis, (figure, panels) = diagnose(scene), _figure(2, 4.6)
    poses = np.asarray(scene.extrinsics)[diagnosis.image_observations > 0]
    chosen = np.flatnonzero(diagnosis.track_lengths > 0)
    chosen = chosen[:: len(chosen) // _MOST_POINTS + 1]
    if not len(chosen):
        return figure
    u, _, vt = np.linalg.svd(poses[..., :3].mean(0) * [[1], [3], [1]])
    turn, centers = u * (1, 1, np.linalg.det(u @ vt)) @ vt, se3.center(poses)
    points, centers = (so3.apply(turn[None], x - centers.mean(0)) for x in (np.asarray(scene.points)[chosen], centers))
    distances = np.linalg.norm(points - np.median(points, 0), axis=1)
    near = distances <= 2 * np.percentile(distances, 90)
    colors = scene.catalog.colors
    shades = "#555555" if colors is None else colors.take(chosen[near], 0, mode="clip") / 300
    gazes = poses[:, 2, :3] @ turn.T
    for axes, title, vertical, sign in zip(panels, ("from above", "from behind"), (2, 1), (1, -1)):
        axes.scatter(points[near, 0], sign * points[near, vertical], 1.5, shades, linewidths=0)
        axes.plot(centers[:, 0], sign * centers[:, vertical], ".", color=_CAMERAS)
        arrows = centers[:, 0], sign * centers[:, vertical], gazes[:, 0], sign * gazes[:, vertical]
        axes.quiver(*arrows, color=_CAMERAS, scale=25, width=0.003)
        axes.set(title=title, aspect="equal", adjustable="datalim")
    return figure


def trajectories(**models: Scene | PoseGraph) -> Any:
    """The path of each model's poses, labelled by its keyword, along the two axes in which the last spreads most."""
    figure, axes = _figure(1, 4.6)
    paths = {
        name: np.asarray(se3.center(x.extrinsics) if isinstance(x, Scene) else x.group.split(x.poses)[1])
        for name, x in models.items()
    }
    x, y = sorted(np.argsort([*paths.values()][-1].var(0))[-2:])
    for name, path in paths.items():
        axes.plot(path[:, x], path[:, y], linewidth=1, label=name)
    axes.set(xlabel="xyz"[x], ylabel="xyz"[y], aspect="equal", adjustable="datalim")
    axes.legend()
    return figure
