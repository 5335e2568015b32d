import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from benchmarks import colmap_models
from jaxba import synthetic
from jaxba.edges.cli.checkpoint import Checkpoint
from tests import reference

FIRST = jaxba.Fixed(poses=np.arange(4) == 0)


def left_behind(path, model, solution):
    checkpoint = Checkpoint(path, 0, model, pytest.fail)
    assert checkpoint.resumed(model, jaxba.Fixed()) is None
    checkpoint.offer(SimpleNamespace(solution=solution))
    return checkpoint


@pytest.mark.parametrize("format", ["colmap", "colmap-text", "bal", "bundler"])
def test_values_come_back_with_all_of_the_inputs_observations(tmp_path, format):
    scene = reference.transformed(synthetic.collection(4, 30)[0], shift=(5e6, 0, 0))
    jaxba.save(scene, tmp_path / "in", format=format)
    scene = jaxba.load(tmp_path / "in")
    moved = scene.replace(points=scene.points + 0.01, distortion=scene.distortion + 0.1)
    checkpoint = left_behind(tmp_path / "so far", scene, moved.replace(mask=scene.point_index > 3))
    resumed = checkpoint.resumed(scene, FIRST)
    assert_allclose(resumed.residuals(), moved.residuals(), atol=1e-5)
    assert_array_equal(resumed.pixels, scene.pixels)
    for other, fixed in ((reference.transformed(scene, 2), FIRST), (scene, jaxba.Fixed(intrinsics=True))):
        with pytest.raises(jaxba.FileError, match="not a checkpoint of this input and these options"):
            checkpoint.resumed(other, fixed)


def test_a_rig(tmp_path):
    colmap_models.generated(cameras=2, frames=2, points=9).write(tmp_path)
    scene = jaxba.load(tmp_path)
    moved = scene.replace(cam_from_rig=scene.rig.cam_from_rig * [1, 1, 1, 2], points=scene.points * 1.1)
    resumed = left_behind(tmp_path / "so far", scene, moved).resumed(scene, jaxba.Fixed())
    assert_allclose(resumed.residuals(), moved.residuals(), atol=1e-9)


def test_a_graph_keeps_the_information_of_the_input(tmp_path):
    (tmp_path / "a.g2o").write_text("EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n")
    graph = jaxba.load(tmp_path / "a.g2o")
    checkpoint = left_behind(tmp_path / "b.g2o", graph, dataclasses.replace(graph, poses=graph.poses + 1))
    resumed = checkpoint.resumed(graph.replace(information=100 * graph.information), jaxba.Fixed())
    assert_allclose(resumed.poses, graph.poses + 1)
    assert_allclose(resumed.information, 100 * graph.information)
    with pytest.raises(jaxba.FileError, match="this name means tum"):
        Checkpoint(tmp_path / "b.tum", 0, graph, pytest.fail)
