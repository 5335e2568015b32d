import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxba
from jaxba import synthetic
from jaxba.models.workflows.partition import partition
from tests import reference


def test_a_shuffled_sequence_is_cut_into_even_overlapping_stretches():
    scene, _ = synthetic.sequence(120, 3000)
    names = np.random.default_rng(0).permutation(121)
    own, grown = (x[:, names] for x in partition(names[scene.image_index], scene.point_index, 121, 3))
    assert own.sum(0).tolist() == [1] * 120 + [0]
    assert (grown >= own).all()
    for members, more in zip(map(np.flatnonzero, own), grown):
        assert 37 <= len(members) == np.ptp(members) + 1 <= 43
        assert 3 <= more.sum() - len(members) <= 12
    with pytest.raises(ValueError, match="from 1 to the 120 observed images"):
        partition(scene.image_index, scene.point_index, 121, 121)


@pytest.mark.slow
def test_regions_come_near_the_whole_solve_and_keep_what_is_fixed():
    start, truth = synthetic.sequence(36, 900, model="SIMPLE_PINHOLE", shared_camera=True)
    start = start.replace(intrinsics=truth.intrinsics)
    fixed, seen = jaxba.Fixed(poses=np.arange(36) == 20, intrinsics=True), []
    result = jaxba.solve_by_regions(start, 3, fixed=fixed, progress=seen.append)
    whole = jaxba.solve(start, fixed=fixed)
    assert result.initial_cost == pytest.approx(reference.cost(start), rel=1e-5)
    assert result.cost == pytest.approx(reference.cost(result.solution), rel=1e-5)
    assert result.rms_error == pytest.approx(whole.rms_error, rel=1e-3)
    assert whole.cost * 0.9999 < result.cost < whole.cost * 1.001
    assert result.history.cost[1] < 1.5 * whole.cost, "the regions were not joined"
    assert [x.cost for x in seen] == result.history.cost[1:].tolist()
    assert_array_equal(result.solution.extrinsics[20], start.extrinsics[20])
    assert_array_equal(result.solution.intrinsics, start.intrinsics)
    assert result.solution.mask is None
