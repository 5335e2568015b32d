"""Writes api.md from the docstrings of the public names: `python docs/api.py`. It needs PyTorch."""

import dataclasses
import enum
import functools
import inspect
import re
import textwrap
from pathlib import Path

import jaxba
import jaxba.torch
from jaxba.models.workflows.covariance import Covariance

TOPICS = {
    "Models": "Scene FeatureScene DepthScene dpvo_step droid_step to_scene PoseGraph Fixed priors CameraModel Lens",
    "Solving": "solve plan Result Status GradientStatus LevenbergMarquardt GaussNewton Implicit Unrolled",
    "Losses": "Squared Huber SoftL1 Cauchy Tukey GemanMcClure CustomLoss",
    "Your own factors": "Problem Variable Factor Slot Role Measures Manifold EUCLIDEAN ROTATION POSE",
    "Visual-inertial BA and sliding windows": "imu marginalize",
    "Batches": "pad pad_to_standard unpad stack unstack",
    "Workflows": "triangulate solve_and_filter align_to_priors covariance Covariance diagnose LocalAdjuster covisible "
    "solve_by_regions bundle_adjustment",
    "Files and reports": "load save FileError write_report plots",
    "PyTorch": "torch",
    "Geometry and generated scenes": "so3 se3 metrics synthetic",
}
MANIFOLDS = {
    "EUCLIDEAN": "The manifold on which a step is added to the value.",
    "ROTATION": "The manifold of 3x3 rotation matrices. A step is a rotation vector, applied on the left.",
    "POSE": "The manifold of 3x4 poses. A step is that of `se3.retract`.",
}
# The other methods of these classes are for the solver.
METHODS = {jaxba.Variable: (), jaxba.Factor: (), jaxba.Fixed: ("replace",), jaxba.Problem: ("values", "with_values")}


def signature(name, function):
    def shown(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, bool | int | float | str | tuple | None):
            default = "..."
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [shown(x) for x in inspect.signature(function).parameters.values() if x.name != "self"]
    return name + str(inspect.Signature(parameters)).replace("'...'", "...").replace("'", '"')


def markdown(docstring):
    """Turns the sections of a Google-style docstring into lists, and its example into a block that the tests run."""

    def section(match):
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```python\n{body}\n```\n\n"
        entries = re.findall(r"^(\S+): (.*(?:\n +.*)*)", body, re.MULTILINE)
        return f"{title}:\n\n" + "".join(f"- `{name}`: {' '.join(text.split())}\n" for name, text in entries) + "\n"

    return re.sub(r"^([A-Z].*):\n+((?:    .*\n+)+)", section, docstring + "\n", flags=re.MULTILINE).strip()


def entries(name, thing, level=3):
    if name in MANIFOLDS:
        yield f"### {name}\n\n{MANIFOLDS[name]}"
        return
    is_model = thing in (jaxba.Scene, jaxba.DepthScene, jaxba.PoseGraph, jaxba.Result, Covariance)
    called = inspect.isroutine(thing) or dataclasses.is_dataclass(thing) or thing in (jaxba.Fixed, jaxba.LocalAdjuster)
    call = [f"`{signature(name, thing)}`"] if called and not is_model else []
    yield "\n\n".join([f"{'#' * level} {name}", *call, markdown(inspect.cleandoc(thing.__doc__))])
    if inspect.ismodule(thing):
        own = [key for key, x in vars(thing).items() if getattr(x, "__module__", "") == thing.__name__]
        members = getattr(thing, "__all__", own)
    else:
        members = METHODS.get(thing, vars(thing)) if inspect.isclass(thing) and not issubclass(thing, enum.Enum) else ()
    for key in (key for key in members if key[0] != "_"):
        member = getattr(thing, key)
        is_documented = inspect.isroutine(member) or isinstance(member, property | functools.cached_property)
        if (is_documented or inspect.isclass(member)) and member.__doc__ and "Alias for field" not in member.__doc__:
            yield from entries(f"{name}.{key}", member, 4)


def page():
    things = vars(jaxba) | {"Covariance": Covariance}
    assert set(jaxba.__all__) <= set(" ".join(TOPICS.values()).split()), "a public name has no topic"
    parts = [
        "# API reference",
        "`python docs/api.py` writes this page from the docstrings. All names are in `jaxba`. The examples follow",
        "```python\nimport numpy as np\n\nimport jaxba\n```",
    ]
    for topic, names in TOPICS.items():
        parts += [f"## {topic}", *(text for name in names.split() for text in entries(name, things[name]))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
