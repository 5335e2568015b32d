"""The calibration that an NVM header can state for all images: `FixedK fx cx fy cy`, and maybe `r`.

The cameras' lines still give f and r. Tools differ on whether the rest has been applied to the pixels already, so the
residuals decide.
"""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxba.edges.formats.bundler.corner import typical_error
from jaxba.edges.formats.export import Export
from jaxba.edges.io.lines import Line, Table
from jaxba.geometry.cameras import CAMERA_MODELS
from jaxba.models import inputs
from jaxba.models.scene.scene import Scene

_TWO_FOCALS = dataclasses.replace(CAMERA_MODELS["NVM_RADIAL"], name="NVM_RADIAL_FX_FY", single_focal=False)


class Applied(NamedTuple):
    """What the header states beyond the scene's camera, because the pixels are free of it."""

    aspect: float
    r: float


def calibrated(path: Path, header: Line, scene: Scene) -> tuple[Scene, Applied] | None:
    """The scene with the header's principal point, and one camera for all images whose lines agree."""
    words = header.text.partition("#")[0].split()[1:]
    if [word.lower() for word in words[:1]] != ["fixedk"]:
        return None
    table = Table.parse(path, [Line(header.number, " ".join(words[1:]))])
    table.refuse(~np.isin(table.lengths, (4, 5)), "expected FixedK fx cx fy cy, and maybe r")
    fx, cx, fy, cy, r = np.append(table.numbers, 0)[:5]
    table.refuse(np.array([min(fx, fy) <= 0]), "the focal lengths of FixedK must be positive")
    cameras, index = np.unique(scene.calibration[:, [0, 4]], axis=0, return_inverse=True)

    def reading(shift: tuple[float, float], aspect: float, extra_r: float) -> tuple[Scene, Applied]:
        pinholes, terms = cameras[:, :1] * (1, aspect, 0, 0) + (0, 0, cx, cy), cameras[:, 1:] + extra_r
        model = scene.model if aspect == 1 else _TWO_FOCALS if terms.any() else CAMERA_MODELS["PINHOLE"]
        changed = scene.replace(
            intrinsics=inputs.matrices(pinholes),
            model=model,
            distortion=terms if model.distortion else None,
            camera_index=index.ravel(),
            pixels=scene.pixels + shift,
        )
        return changed, Applied(fy / fx / aspect, 0 if terms.any() else r)

    # Without FixedK, which several cameras cannot have, two focal lengths could not be written back.
    aspects = [1, fy / fx] if len(np.unique(index.ravel()[scene.image_index])) == 1 else [1]
    choices = [(cx, cy), (0, 0)], dict.fromkeys(aspects), dict.fromkeys([0, 0 if cameras[:, 1].any() else r])
    return min(itertools.starmap(reading, itertools.product(*choices)), key=lambda found: typical_error(found[0]))


def header_words(export: Export, applied: Applied) -> str:
    """FixedK as the scene now has it, or nothing if no one camera of the format serves all images."""
    used = export.scene.camera_index[export.images] if len(export.images) else export.scene.camera_index
    cameras = export.calibration[np.unique(used)]
    known = export.scene.model in (_TWO_FOCALS, CAMERA_MODELS["NVM_RADIAL"], CAMERA_MODELS["PINHOLE"])
    if not known or len(np.unique(cameras, axis=0)) != 1:
        return ""
    fx, fy, cx, cy, r = np.append(cameras[0], 0)[:5].tolist()
    return f" FixedK {fx} {cx} {fy * applied.aspect} {cy} {r + applied.r}"
