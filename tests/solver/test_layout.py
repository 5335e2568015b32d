import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxba
from jaxba.solver.factors.layout import arrange

traced_arrange = jax.jit(arrange, static_argnums=1)


def assert_complete(layout, groups):
    placed = layout.rows >= 0
    assert_array_equal(np.sort(layout.rows[placed]), np.arange(len(groups)))
    assert (groups[layout.rows] == layout.groups[:, None])[placed].all()


@given(st.integers(0, 2**31), st.floats(0.02, 5))
def test_host_and_device_place_every_row_once_and_alike(seed, evenness):
    rng = np.random.default_rng(seed)
    groups = rng.choice(12, 1025, p=rng.dirichlet(np.full(12, evenness)))
    layout, traced = arrange(groups, 12), traced_arrange(groups, 12)
    assert_complete(layout, groups)
    assert_array_equal(layout.rows, traced.rows)
    assert_array_equal(layout.groups, traced.groups)


def test_more_groups_than_sixteen_bits_hold():
    groups = np.random.default_rng(0).integers(0, 70_000, 200_000)
    assert_complete(jax.device_get(traced_arrange(groups, 70_000)), groups)
    assert_complete(arrange(groups, 70_000), groups)


@pytest.mark.parametrize(("make", "long"), [(jaxba.synthetic.collection, False), (jaxba.synthetic.sequence, True)])
def test_a_graph_with_enough_rows_to_be_sampled_is_judged_as_a_whole(make, long):
    scene = make(60, 12_000)[0]
    assert len(scene.pixels) > 4 * 128 * 60
    assert jaxba.plan(scene, "pcg").long == long
