"""The `jaxba` command."""

import enum
import gc
import json
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import numpy as np
import typer
from rich.console import Console

from jaxba.edges import plots
from jaxba.edges.cli import choices, outputs
from jaxba.edges.cli.checkpoint import Checkpoint
from jaxba.edges.cli.progress import BackgroundSolve
from jaxba.edges.devices import start_for_command
from jaxba.edges.formats.registry import FORMATS, Destination, destination, load, save
from jaxba.edges.io.files import FileError
from jaxba.edges.report import write_report
from jaxba.geometry.losses import LOSSES, Loss
from jaxba.models import synthetic
from jaxba.models.alignment import align_to_priors
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene.scene import Scene
from jaxba.models.workflows.diagnostics import diagnose
from jaxba.models.workflows.outliers import FilteredResult, solve_and_filter
from jaxba.models.workflows.regions import solve_by_regions
from jaxba.solver.options import LINEAR_SOLVERS, PRECISIONS
from jaxba.solver.result import Result

app = typer.Typer(
    help="Fast bundle adjustment.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

LinearSolver = enum.StrEnum("LinearSolver", LINEAR_SOLVERS)  # type: ignore[misc]
Precision = enum.StrEnum("Precision", PRECISIONS)  # type: ignore[misc]
Device = enum.StrEnum("Device", ["auto", "cpu", "gpu", "tpu"])

Format = enum.StrEnum("Format", {name: name for name in FORMATS})  # type: ignore[misc]

Input = Annotated[
    Path,
    typer.Argument(metavar="INPUT", help="A COLMAP folder, or a BAL, Bundler, NVM, g2o or TORO file.", readable=False),
]
DeviceOption = Annotated[Device, typer.Option(help="By default, the best that JAX finds.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
FormatOption = Annotated[
    Format | None, typer.Option("--format", help="Of OUTPUT. By default, what its name says, or else INPUT's.")
]
LossyOption = Annotated[bool, typer.Option("--lossy", help="Fit the nearest cameras that the output format has.")]


RepairOption = Annotated[
    bool, typer.Option("--repair-information", help="In a pose graph, set negative eigenvalues to zero.")
]


def _held(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{description} May be repeated.")


def _start_jax(device: Device, devices: int | None = None) -> None:
    start_for_command(None if device == Device.auto else device.value, devices)


def _run(
    job: Callable[[BackgroundSolve], Result[Any]], checkpoint: Checkpoint | None = None
) -> tuple[Result[Any], bool]:
    background = BackgroundSolve(job)
    interrupted = background.watch(Console(stderr=True), checkpoint.offer if checkpoint else None)
    result = background.result
    if result is None:
        _fail("interrupted before the first iteration; nothing was written", 130)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # another Ctrl-C must not cost the result
    if checkpoint:
        checkpoint.offer(result, now=True)
    return result, interrupted


def _show(result: Result[Any], interrupted: bool, as_json: bool, written: list[Any], **more: Any) -> None:
    print(json.dumps(_report(result, interrupted) | more) if as_json else _summary(result, interrupted, written))
    if interrupted:
        _exit_now(0)


def _note(message: str) -> None:
    print(f"jaxba: {message}", file=sys.stderr)


def _save(model: Any, target: Destination, lossy: bool) -> None:
    save(model, target.path, format=target.format, lossy=lossy)
    for remark in outputs.remarks(model, target.format):
        _note(remark)


def _report(result: Result[Any], interrupted: bool) -> dict[str, Any]:
    numbers = "initial_cost", "cost", "initial_rms_error", "rms_error", "iterations", "behind"
    return {
        "status": "INTERRUPTED" if interrupted else str(result.status),
        "converged": bool(result.converged),
        **{name: getattr(result, name).item() for name in numbers},
        **{name: getattr(result, name) for name in ("linear_solver", "precision", "device")},
        **({"dropped": result.dropped.counts()} if isinstance(result, FilteredResult) else {}),
    }


def _summary(result: Result[Any], interrupted: bool, written: list[Any]) -> str:
    lines = str(result).splitlines()
    if interrupted:
        lines[0] = f"INTERRUPTED after iteration {result.iterations}: this is the best state so far"
    return "\n".join([*lines, *(f"  wrote      {path}" for path in written if path)])


def _with_positions(scene: Scene, path: Path, sigma: float, loss: Loss) -> tuple[Scene, dict[str, Any]]:
    """The scene in the frame of its position priors, and what to report about that frame."""
    prior, table = choices.position_priors(path, scene, sigma, loss)
    scene = align_to_priors(scene.replace(priors=[prior]))
    if table.strangers:
        _note(f"{path}: {table.strangers} lines name no image of the scene")
    if table.unfixed:
        _note(f"{path}: {table.unfixed} lines have no position")
    if not table.origin:
        return scene, {}
    latitude, longitude, altitude = table.origin
    origin = f"latitude {latitude}, longitude {longitude}, altitude {altitude}"
    _note(f"the result is in metres east, north and up from the origin at {origin}")
    return scene, {"origin": table.origin._asdict()}


@app.command()
def solve(
    path: Input,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="OUTPUT", help="Where to write the result.")
    ] = None,
    format_name: FormatOption = None,
    lossy: LossyOption = False,
    repair: RepairOption = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page about the solve.")] = None,
    loss: Annotated[str | None, typer.Option(help=f"squared, or NAME:SCALE in pixels: {', '.join(LOSSES)}.")] = None,
    max_iterations: Annotated[int, typer.Option(min=0)] = 100,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Stop at this relative change of the cost: 1e-6, or 1e-4 with --max-error."),
    ] = None,
    fix: Annotated[list[choices.Part] | None, _held("PART", f"Hold all {', '.join(choices.Part)}.")] = None,
    fix_image: Annotated[list[str] | None, _held("NAME_OR_ID", "Hold an image's pose, or a graph's.")] = None,
    fix_camera: Annotated[list[str] | None, _held("ID", "Hold a camera's intrinsics.")] = None,
    fix_point: Annotated[list[str] | None, _held("ID", "Hold a point.")] = None,
    refine_principal_point: Annotated[
        bool, typer.Option("--refine-principal-point", help="It is held otherwise.")
    ] = False,
    position_priors: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of images and their GPS or Cartesian positions.")
    ] = None,
    position_sigma: Annotated[float, typer.Option(help="For the lines that have none.")] = 1.0,
    position_loss: Annotated[
        str, typer.Option(help="As --loss, for position priors, with the scale in standard deviations.")
    ] = "cauchy:2.8",
    max_error: Annotated[
        float | None, typer.Option(metavar="PIXELS", help="Drop outliers, and recover lost points and images.")
    ] = None,
    min_angle: Annotated[
        float | None, typer.Option(metavar="DEGREES", help="With --max-error; 1.5 by default.")
    ] = None,
    anneal: Annotated[
        float | None,
        typer.Option(metavar="FACTOR", help="With --max-error, how much wider the first loss is; 4 by default."),
    ] = None,
    linear_solver: LinearSolver = LinearSolver["auto"],
    precision: Precision = Precision["auto"],
    device: DeviceOption = Device.auto,
    devices: Annotated[int | None, typer.Option(min=1, max=1024, help="Split the points over this many.")] = None,
    regions: Annotated[int | None, typer.Option(min=1, help="Solve this many parts in turn, in less memory.")] = None,
    sweeps: Annotated[int, typer.Option(min=0, help="With --regions, the most passes over all parts.")] = 20,
    checkpoint_path: Annotated[
        Path | None,
        typer.Option("--checkpoint", metavar="PATH", help="Save here as it goes. Go on from it if it exists."),
    ] = None,
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="The time between saves.")] = 60.0,
    as_json: JsonOption = False,
) -> None:
    """Refine a reconstruction or a pose graph. Ctrl-C stops and keeps the best state."""
    options: dict[str, Any] = {
        "loss": loss and choices.loss(loss),
        "max_iterations": max_iterations,
        **({} if tolerance is None else {"tolerance": tolerance}),
        "linear_solver": linear_solver.value,
        "precision": precision.value,
        "devices": devices,
    }
    prior_loss = choices.loss(position_loss, "--position-loss")
    filtering: dict[str, Any] = {"max_error": max_error, "anneal": anneal}
    filtering["min_angle"] = min_angle and math.radians(min_angle)
    filtering = {name: value for name, value in filtering.items() if value is not None}
    if filtering and max_error is None:
        raise ValueError("--min-angle and --anneal need --max-error")
    if filtering and regions:
        raise ValueError("--max-error cannot go with --regions")
    outputs.check_own_places(path, output, report=report, checkpoint=checkpoint_path)
    if report:
        plots.require_matplotlib()
    _start_jax(device, devices)
    model = load(path, repair_information=repair)
    if isinstance(model, PoseGraph) and (fix or fix_camera or fix_point or position_priors or filtering or regions):
        raise FileError(
            path, "a pose graph takes --fix-image, but no other --fix, --position-priors, --max-error or --regions"
        )
    if not len(model.edges if isinstance(model, PoseGraph) else model.pixels):
        _note(f"{path} holds no observations")
    target = destination(model, output, format_name) if output else None
    outputs.check_files_apart(model, target.files if target else [], report, checkpoint_path, position_priors)
    held = fix or (), fix_image or (), fix_camera or (), fix_point or ()
    options["fixed"] = choices.fixed(model, *held, refine_principal_point)
    start, frame = (
        _with_positions(model, position_priors, position_sigma, prior_loss) if position_priors else (model, {})
    )
    if checkpoint_path and refine_principal_point and not model.catalog.format.startswith("colmap"):
        raise FileError(path, "its format holds no principal point for a checkpoint; convert it to COLMAP first")
    checkpoint = Checkpoint(checkpoint_path, checkpoint_seconds, model, _note) if checkpoint_path else None
    if checkpoint and (resumed := checkpoint.resumed(start, options["fixed"])):
        _note(f"going on from {checkpoint_path}")
        start = align_to_priors(resumed) if position_priors else resumed
    if output and target and target.format != model.catalog.format and not lossy:
        outputs.check_expressible(model, output, target.format)

    def job(background: BackgroundSolve) -> Result[Any]:
        if regions:
            return solve_by_regions(start, regions, sweeps=sweeps, progress=background.publish, **options)
        if filtering:
            return solve_and_filter(start, solver=background.solve, **filtering, **options)
        return background.solve(start, **options)

    try:
        result, interrupted = _run(job, checkpoint)
    except FileError:
        raise
    except (ValueError, MemoryError) as error:
        raise FileError(path, str(error)) from None
    if target:
        _save(result.solution.replace(priors=None) if position_priors else result.solution, target, lossy)
    if report:
        write_report(model, result, report, str(path))
    _show(result, interrupted, as_json, [*(target.written if target else ()), report], **frame)


@app.command()
def convert(
    path: Input,
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="A folder/, or NAME.txt, .out, .nvm, .ply, .g2o or .tum.")
    ],
    format_name: FormatOption = None,
    lossy: LossyOption = False,
    repair: RepairOption = False,
) -> None:
    """Write a reconstruction in another format. What would change its errors is refused without --lossy."""
    model = load(path, repair_information=repair)
    _save(model, destination(model, output, format_name), lossy)


def _scene_facts(scene: Scene) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        squared, behind = (scene.residuals() ** 2).sum(), (scene.depths() <= 0).sum()
    return {
        "images": len(scene.extrinsics),
        "points": len(scene.points),
        "observations": len(scene.pixels),
        "cameras": len(scene.camera_models),
        "camera_model": scene.model.name,
        "cost": float(squared / 2),
        "rms_error": math.sqrt(squared / max(len(scene.pixels), 1)),
        "behind": int(behind),
        **diagnose(scene).summary(),
    }


def _graph_facts(graph: PoseGraph) -> dict[str, Any]:
    counts, terms = (len(graph.poses), len(graph.edges)), [(graph.residuals(), graph.information)]
    if graph.prior_index is not None:
        errors = graph.group.error(graph.group.between(graph.prior_poses, graph.poses[graph.prior_index]))
        terms.append((errors, graph.prior_information))
    cost = float(sum(np.einsum("ki,kij,kj->", x, np.asarray(information), x) for x, information in terms) / 2)
    return {"group": graph.group.name, "poses": counts[0], "edges": counts[1], "cost": cost}


@app.command()
def info(path: Input, repair: RepairOption = False, as_json: JsonOption = False) -> None:
    """Describe a reconstruction or a pose graph without changing it."""
    model = load(path, repair_information=repair)
    facts = {"format": model.catalog.format} | (_scene_facts if isinstance(model, Scene) else _graph_facts)(model)
    facts = {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in facts.items()}
    if as_json and isinstance(model, PoseGraph):
        facts |= {"images": facts["poses"], "points": 0, "observations": facts["edges"]}
    shown = {key: f"{x:.7g}" if isinstance(x, float) else "not finite" if x is None else x for key, x in facts.items()}
    print(json.dumps(facts) if as_json else "\n".join(f"{name.replace('_', ' '):21}{x}" for name, x in shown.items()))


@app.command()
def demo(device: DeviceOption = Device.auto, as_json: JsonOption = False) -> None:
    """Generate a photo collection with 0.5 px of noise, and solve it."""
    _start_jax(device)
    scene, _ = synthetic.collection(images=50, points=10_000)
    print(f"A generated scene: 50 images, 10,000 points, {len(scene.pixels):,} observations", file=sys.stderr)
    _show(*_run(lambda background: background.solve(scene, max_iterations=100)), as_json, [])


def _exit_now(code: int) -> NoReturn:
    """Leaves without waiting for a solve that is still running."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _fail(message: str, code: int = 1) -> NoReturn:
    _note(message)
    _exit_now(code)


def main() -> None:
    gc.set_threshold(200_000)  # tracing makes many objects and little garbage
    try:
        app(prog_name="jaxba")
    except (ValueError, ImportError) as error:
        _fail(str(error))
    except MemoryError as error:
        _fail(str(error) or "there is not enough memory")
    finally:
        gc.freeze()  # or else Python would spend a third of a second on taking JAX's modules apart
