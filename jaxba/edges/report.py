"""One self-contained HTML page about a solve."""

import base64
import html
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxba.edges import plots
from jaxba.edges.formats.registry import check_spares_input, check_spares_models
from jaxba.edges.io.files import writing
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.scene import Scene
from jaxba.models.workflows.diagnostics import diagnose
from jaxba.solver.result import Result

_WORST = 15
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; color: #222 }
h1, td { overflow-wrap: anywhere } pre { background: #f4f4f4; padding: 1em; white-space: pre-wrap }
img { width: 520px; max-width: 100% } img.wide { width: 1040px }
table { border-collapse: collapse } th, td { padding: .25em .9em; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
"""


def _image(figure: Any, description: str, kind: str = "") -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=140)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img class="{kind}" alt="{description}" src="data:image/png;base64,{encoded}">'


def _table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        texts = (f"{x:.3f}" if isinstance(x, float) else f"{x:,}" if isinstance(x, int) else str(x) for x in cells)
        return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def _scene_sections(before: Scene, after: Scene) -> list[str]:
    old, new = diagnose(before), diagnose(after)
    names = [*(after.catalog.image_names or ())]
    names += [f"image {i}" for i in range(len(names), len(after.camera_index))]
    counts = {"images": len(names), "points": len(after.local_points), "observations": int(new.track_lengths.sum())}

    def image_table(order: Any) -> str:
        columns = new.image_observations, old.image_errors, new.image_errors
        rows = (
            [names[i], *(column[i].item() for column in columns), "yes" * bool(new.weak_images[i])]
            for i in order[:_WORST]
        )
        return _table(["image", "observations", "mean error before (px)", "after (px)", "weak"], rows)

    return [
        _image(plots.errors(before, after), "histogram of pixel errors"),
        _image(plots.image_errors(before, after), "error by image"),
        "<h2>Counts</h2>",
        _table(["scene", "count"], ((name.replace("_", " "), x) for name, x in (counts | new.summary()).items())),
        f"<h2>Worst images</h2>{image_table(np.argsort(-new.image_errors))}",
        f"<h2>Weak images</h2>{image_table(np.flatnonzero(new.weak_images))}" if new.weak_images.any() else "",
        f"<h2>Cameras and points</h2>{_image(plots.view(after), 'cameras and points', 'wide')}",
    ]


def write_report(
    before: Scene | PoseGraph, result: Result[Any], path: str | os.PathLike[str], title: str = "Bundle adjustment"
) -> None:
    """Writes a page with convergence, errors before and after, the worst images, and a view of cameras and points.

    For a pose graph it shows convergence and the trajectory. It needs the `plot` extra.
    """
    check_spares_input(before, [Path(path)])
    check_spares_models(Path(path))
    body = [
        f"<h1>{html.escape(title)}</h1><pre>{html.escape(str(result))}</pre>",
        _image(plots.convergence(result), "cost by iteration"),
    ]
    if isinstance(before, Scene):
        body += _scene_sections(before, result.solution)
    else:
        body.append(_image(plots.trajectories(before=before, after=result.solution), "trajectories"))
    head = (
        f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{html.escape(title)}</title>'
    )
    page = (
        f'<!doctype html><html lang="en"><head>{head}<style>{_STYLE}</style></head><body>{"".join(body)}</body></html>'
    )
    with writing(Path(path)) as file:
        file.write(page.encode(errors="replace"))
