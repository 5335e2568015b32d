"""Feature-metric bundle adjustment, as in Pixel-Perfect SfM (Lindenberger et al., 2021)."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxba.arrays import Array, add_at, is_traced, look_up, max_at, namespace, positive, pytree, repeat, where
from jaxba.models import inputs
from jaxba.models.fixed import Fixed
from jaxba.models.scene.reprojection import Depth, Reprojection
from jaxba.models.scene.sampling import bicubic
from jaxba.models.scene.scene import Scene
from jaxba.solver.problem import Problem


@dataclasses.dataclass(frozen=True)
class _FeatureError:
    """The feature where a point appears, less its reference. What the scene measures besides pixels follows."""

    reprojection: Reprojection

    def __call__(self, *arguments: Any) -> Float[Array, "channels+"]:
        *values, (measured, index, keypoint, reference), (maps, stride) = arguments
        error = self.reprojection(*values, measured)
        feature = bicubic(maps, index, keypoint + error[:2] / stride)
        return namespace(error).concatenate([feature - reference, error[2:]])


@dataclasses.dataclass(frozen=True)
class _FeatureDepth:
    depth: Depth

    def __call__(self, *arguments: Any) -> Float[Array, ""]:
        return self.depth(*arguments[:-1])


@pytree
class FeatureScene:
    """A scene whose points are to look alike in all of their images, wherever their keypoints were detected.

    `solve` minimises the distance of each point's reference from the feature where it appears, which is interpolated
    bicubically. Start from a scene that is solved already. The result is `result.solution.scene`.

    Attributes:
        scene: Its masks, weights, priors and measured depths count. Its `information` does not.
        references: `[points, channels]`. By default, the feature at one of a point's keypoints: the most typical.
    """

    scene: Scene
    maps: Float[Array, "maps height width channels"]
    map_index: Int[Array, "*observations"]
    keypoints: Float[Array, "*observations 2"]  # in cells of their maps
    stride: Float[Array, "2"]
    references: Float[Array, "points channels"]

    @classmethod
    def from_maps(
        cls,
        scene: Scene,
        maps: Float[Array, "images height width channels"],
        *,
        stride: Any = 1.0,
        references: Float[Array, "points channels"] | None = None,
    ) -> "FeatureScene":
        """With a feature map for each image. A cell is `stride` pixels wide and high. The first begins at (0, 0)."""
        maps = inputs.shaped("maps", inputs.floats(maps), (len(scene.camera_index), "height", "width", "channels"))
        return cls._of(scene, maps, scene.observation_indices()[0], scene.pixels, stride, references)

    @classmethod
    def from_patches(
        cls,
        scene: Scene,
        patches: Float[Array, "*observations height width channels"],
        corners: Float[Array, "*observations 2"],
        *,
        stride: Any = 1.0,
        references: Float[Array, "points channels"] | None = None,
    ) -> "FeatureScene":
        """With a patch around each observation, whose first cell begins at the pixel in `corners`."""
        rows = scene.pixels.shape[:-1]
        patches = inputs.shaped("patches", inputs.floats(patches), (*rows, "height", "width", "channels"))
        corners = inputs.shaped("corners", inputs.floats(corners), (*rows, 2))
        index = np.arange(math.prod(rows), dtype=np.int32).reshape(rows)
        maps = patches.reshape(index.size, *patches.shape[-3:])
        return cls._of(scene, maps, index, scene.pixels - corners, stride, references)

    @classmethod
    def _of(cls, scene: Scene, maps: Array, index: Array, pixels: Array, stride: Any, given: Any) -> "FeatureScene":
        stride, active = inputs.broadcast("stride", stride, (2,)), scene.to_problem().factors[0].active()
        if math.prod(maps.shape[:-1]) >= 2**31 or not maps.size:
            raise ValueError(f"the features must have from 1 to 2^31 cells, got shape {maps.shape}")
        if not is_traced(stride) and not (stride > 0).all():
            raise ValueError(f"stride must be positive, got {stride}")
        stride = stride.astype(pixels.dtype)
        keypoints = where(active, pixels, 0) / stride[(None,) * active.ndim] - 0.5
        if not is_traced(keypoints) and (outside := ~(abs(_from_middle(keypoints, maps)) <= 1).all(-1)).any():
            place = ", ".join(map(str, np.argwhere(outside)[0]))
            raise ValueError(f"observation {place} is NaN or lies outside its features: check the stride and the axes")
        if given is None:
            points, count = scene.observation_indices()[1], len(scene.local_points)
            given = _typical(
                where(active, bicubic(maps, index, keypoints), 0), active, points.clip(0, count - 1), count
            )
        references = inputs.shaped("references", inputs.floats(given), (len(scene.local_points), maps.shape[-1]))
        return cls(scene, maps, index, keypoints, stride, references)

    def to_problem(self, fixed: Fixed | None = None) -> Problem:
        """That of the scene, with features in its first factor."""
        problem = self.scene.to_problem(fixed)
        factor: Any = problem.factors[0]
        references = look_up(self.references, self.scene.observation_indices()[1])
        factor = dataclasses.replace(
            factor,
            residual=_FeatureError(factor.residual),
            depth=_FeatureDepth(factor.depth),
            data=(factor.data, self.map_index, self.keypoints, references),
            parameters=(self.maps, self.stride),
            information=None,
        )
        return Problem(problem.variables, (factor, *problem.factors[1:]))

    def with_values(self, values: dict[str, Array]) -> "FeatureScene":
        """With the values of a solved `to_problem`."""
        return dataclasses.replace(self, scene=self.scene.with_values(values))


def _from_middle(keypoints: Array, maps: Array) -> Array:
    """As a share of the way to two cells beyond the edge."""
    size = np.array(maps.shape[2:0:-1])[(None,) * (keypoints.ndim - 1)]
    return (2 * keypoints + 1 - size) / (size + 4)


def _typical(features: Array, active: Array, points: Array, count: int) -> Float[Array, "count channels"]:
    """For each point, the feature that is nearest to the geometric median of its own."""
    features, active, points = features.reshape(-1, features.shape[-1]), active.ravel(), points.ravel()
    xp, total = namespace(features, active, points), functools.partial(add_at, count, points)

    def reweighted(weights: Array) -> Array:
        middles = total(weights[:, None] * features) / positive(total(weights))[:, None]
        distances = xp.sqrt(((features - look_up(middles, points)) ** 2).sum(1))
        return active / positive(distances + 0.1 * look_up(total(active * distances), points))

    rows = xp.arange(len(points), dtype=np.int32)
    nearness = repeat(4, reweighted, active.astype(features.dtype))
    # Near ties, as between the only two views, go to the last, so that rounding cannot decide them.
    is_best = active & (nearness >= 0.999 * look_up(max_at(count, points, nearness), points))
    return look_up(features, max_at(count, points, xp.where(is_best, rows, -1)))
