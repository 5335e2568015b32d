"""Priors, Sim(3), long ids and TORO, against g2o and GTSAM."""

import json
import subprocess
import sys
from pathlib import Path

import g2opy as g2o
import gtsam
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from tests.edges.test_g2o import PLANAR, SPATIAL, dense_information, loaded, our_chi2, pose_3d, words

GTSAM_DATA = Path(gtsam.findExampleDataFile("w100.graph")).parent
TURNED = f"PARAMS_SE3OFFSET 0 0 0 0 {pose_3d().split(maxsplit=3)[3]}\n"


def their_chi2(path):
    optimizer = g2o.SparseOptimizer()
    optimizer.set_algorithm(g2o.OptimizationAlgorithmGaussNewton(g2o.BlockSolverX(g2o.LinearSolverEigenX())))
    assert optimizer.load(str(path))
    optimizer.initialize_optimization()
    optimizer.compute_active_errors()
    return optimizer.chi2()


def chi2_with_priors(graph):
    errors = graph.group.error(graph.group.between(graph.prior_poses, graph.poses[graph.prior_index]))
    return our_chi2(graph) + np.einsum("ki,kij,kj->", errors, graph.prior_information, errors)


@pytest.mark.parametrize(
    "text",
    [
        f"{PLANAR}EDGE_PRIOR_SE2 7 1 2 -3 {dense_information(3)}\nEDGE_PRIOR_SE2_XY 7 3 1 {dense_information(2)}\n",
        f"{TURNED}{SPATIAL}EDGE_SE3_PRIOR 7 0 {pose_3d()} {dense_information(6)}\n",
        f"{TURNED}{SPATIAL}EDGE_SE3_XYZ_PRIOR 7 0 1 2 3 {dense_information(3)}\n",
    ],
    ids=["planar", "spatial", "position"],
)
def test_priors_cost_what_they_do_in_g2o(tmp_path, text):
    graph = loaded(tmp_path, text)
    jaxba.save(graph, tmp_path / "b.g2o")
    expected = their_chi2(tmp_path / "a.g2o")
    assert expected > 1.0001 * our_chi2(graph)
    found = chi2_with_priors(graph), their_chi2(tmp_path / "b.g2o"), chi2_with_priors(jaxba.load(tmp_path / "b.g2o"))
    assert_allclose(found, expected)


def test_info_counts_priors(tmp_path):
    loaded(tmp_path, f"{PLANAR}EDGE_PRIOR_SE2 7 1 2 -3 {dense_information(3)}\n")
    facts = subprocess.check_output([sys.executable, "-m", "jaxba", "info", tmp_path / "a.g2o", "--json"])
    assert 2 * json.loads(facts)["cost"] == pytest.approx(their_chi2(tmp_path / "a.g2o"))


@pytest.mark.parametrize(
    ("start", "message"),
    [("", "offset that has no PARAMS"), ("PARAMS_SE3OFFSET 0 1 0 0 0 0 0 1\n", "offset from the body")],
)
def test_a_prior_that_cannot_be_expressed_is_refused(tmp_path, start, message):
    with pytest.raises(jaxba.FileError, match=message):
        loaded(tmp_path, f"{start}{SPATIAL}EDGE_SE3_PRIOR 7 0 {pose_3d()} {dense_information(6)}\n")


def test_similarities_in_both_of_g2os_forms(tmp_path):
    first, second, measured = np.random.default_rng(0).normal(size=(3, 7)) * 0.5
    measured = (g2o.Sim3(first).inverse() * g2o.Sim3(second) * g2o.Sim3(measured * 1e-3)).log()
    # The classic form lists logarithms of world from body, and g2o keeps their inverses.
    optimizer, edge = g2o.SparseOptimizer(), g2o.EdgeSim3()
    for i, logarithm in enumerate((first, second)):
        vertex = g2o.VertexSim3Expmap()
        vertex.set_id(i)
        vertex.set_estimate(g2o.Sim3(logarithm).inverse())
        optimizer.add_vertex(vertex)
        edge.set_vertex(i, vertex)
    edge.set_measurement(g2o.Sim3(measured).inverse())
    edge.set_information(information := np.diag(np.arange(1.0, 8)) + 0.5)
    optimizer.add_edge(edge)
    edge.compute_error()
    optimizer.save(str(tmp_path / "theirs.g2o"))
    text = "".join(f"VERTEX_SIM3:EXPMAP {i} {words(x)} 500 501 320 240\n" for i, x in enumerate((first, second)))
    graph = loaded(tmp_path, f"{text}EDGE_SIM3:EXPMAP 0 1 {words(measured)} {words(information[np.triu_indices(7)])}")
    assert_allclose(jaxba.load(tmp_path / "theirs.g2o").poses, graph.poses, atol=2e-5)
    # g2o's error is the logarithm, which is ours to first order.
    assert our_chi2(graph) == pytest.approx(edge.chi2(), rel=2e-3)

    jaxba.save(graph, tmp_path / "b.g2o")
    assert_allclose(np.float64((tmp_path / "b.g2o").read_text().split()[2:13]), [*first, 500, 501, 320, 240])
    jaxba.save(graph.replace(catalog=None), tmp_path / "c.g2o")
    assert their_chi2(tmp_path / "c.g2o") == pytest.approx(edge.chi2())


@pytest.mark.parametrize("first", [gtsam.symbol("x", 0), 2**64 - 3])
def test_long_ids_stay_apart(tmp_path, first):
    ids = [first + 2, first, first + 1]
    text = "".join(f"VERTEX_SE2 {x} {i} 0 0\n" for i, x in enumerate(ids))
    graph = loaded(tmp_path, f"{text}FIX {first}\nEDGE_SE2 {first} {first + 1} 1 0 0 1 0 0 1 0 1\n")
    assert (graph.edges.tolist(), graph.fixed.tolist()) == ([[1, 2]], [False, True, False])
    jaxba.save(graph, tmp_path / "b.g2o")
    assert list(gtsam.readG2o(str(tmp_path / "b.g2o"))[1].keys()) == sorted(ids)
    jaxba.save(graph, tmp_path / "b.tum")
    assert [int(line.split()[0]) for line in (tmp_path / "b.tum").read_text().splitlines()] == sorted(ids)


@pytest.mark.parametrize("start", ["# made by hand\n\n#\n", "PARAMS_CAMERACALIB 4 0 0 0 0 0 0 1 500 500 320 240\n"])
def test_other_first_lines(tmp_path, start):
    (tmp_path / "a.txt").write_text(start + SPATIAL)
    jaxba.save(jaxba.load(tmp_path / "a.txt"), tmp_path / "b.txt")
    assert (tmp_path / "b.txt").read_text().startswith("VERTEX_SE3" if "#" in start else start)


@pytest.mark.parametrize("entries", ["9 1 8 7 2 0.5", "9 1 2 8 0.5 7"], ids=["TORO's order", "row by row"])
def test_the_order_of_a_planar_toro_edge(tmp_path, entries):
    graph = loaded(tmp_path, f"EDGE2 0 1 1 0 0 {entries}\nEDGE2 1 2 1 0 0\nEQUIV 0 2\n")
    assert_array_equal(graph.information, [[[9, 1, 2], [1, 8, 0.5], [2, 0.5, 7]], np.eye(3)])
    jaxba.save(graph, tmp_path / "b.graph")
    assert (tmp_path / "b.graph").read_text().endswith("1.0 0.0 1.0 1.0 0.0 0.0\nEQUIV 0 2\n")


def test_spatial_toro_has_gtsams_poses(tmp_path):
    text = f"VERTEX3 0 1 2 3 0.3 -1.1 2.5\nVERTEX3 1 0 1 0 1 {np.pi / 2} 0\nEDGE3 0 1 1 2 3 .1 .2 .3 "
    graph = loaded(tmp_path, text + words(np.diag([1, 2, 3, 4, 5, 6])[np.triu_indices(6)]))
    assert_array_equal(graph.information, [np.diag([4, 5, 6, 1, 2, 3])])
    jaxba.save(graph, tmp_path / "b.graph")
    for name in "a.g2o", "b.graph":
        factors, values = gtsam.load3D(str(tmp_path / name))
        assert_allclose([values.atPose3(i).matrix()[:3] for i in range(2)], graph.poses, atol=1e-7)
        assert_allclose(factors.at(0).measured().matrix()[:3], graph.measurements[0], atol=1e-12)
    with pytest.raises(jaxba.FileError, match="toro cannot hold fixed poses"):
        jaxba.save(graph.replace(fixed=np.array([True, False])), tmp_path / "b.graph")


def test_the_graphs_that_come_with_gtsam():
    pose_tags, count = {"VERTEX2", "VERTEX3", "VERTEX_SE2", "VERTEX_SE3:QUAT", "EQUIV"}, 0
    for path in (path for suffix in ("g2o", "graph", "txt") for path in GTSAM_DATA.glob(f"*.{suffix}")):
        tags = [line.split(maxsplit=1)[0] for line in path.read_text().splitlines() if line.strip()]
        edges = sum(tag in ("EDGE2", "EDGE3", "EDGE_SE2", "EDGE_SE3:QUAT") for tag in tags)
        if path.name.startswith("T1_city"):  # a format of its own, with several hypotheses for an edge
            continue
        if edges and edges + sum(tag in pose_tags for tag in tags) == len(tags):
            assert len(jaxba.load(path).edges) == edges
            count += 1
        elif edges:
            with pytest.raises(jaxba.FileError, match="no landmarks"):
                jaxba.load(path)
    assert count >= 15
