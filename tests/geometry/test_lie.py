import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from jaxba import se3, so3

AXIS = np.array([2.0, -3.0, 6.0]) / 7
ANGLES = [0, 1e-10, 1e-6, 1e-3, 0.03, 0.0633, 0.2, 0.44, 0.46, 1, 3, np.pi - 1e-3]
twists = st.lists(st.floats(-1.7, 1.7), min_size=6, max_size=6).map(np.array)


def twist_matrix(twist):
    matrix = np.zeros((4, 4))
    matrix[:3] = np.column_stack([np.cross(np.eye(3), twist[:3]), twist[3:]])
    return matrix


def exact_derivatives(twist):
    """The exponential and its first two derivatives along a fixed direction, from one block exponential."""
    a, b, zero = twist_matrix(twist), twist_matrix(DIRECTION), np.zeros((4, 4))
    blocks = expm(np.block([[a, b, zero], [zero, a, b], [zero, zero, a]]))
    return blocks[:3, :4], blocks[:3, 4:8], 2 * blocks[:3, 8:]


DIRECTION = np.array([0.3, 0.5, -0.4, 0.2, -0.7, 0.1])


def derivatives(function, x):
    def first(x):
        return jax.jvp(function, (x,), (DIRECTION.astype(x.dtype),))[1]

    return function(x), first(x), jax.jvp(first, (x,), (DIRECTION.astype(x.dtype),))[1]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_exp_and_log_with_two_derivatives(x64, dtype, tolerance):
    both = jax.jit(lambda x: (derivatives(se3.exp, x), derivatives(lambda x: se3.log(se3.exp(x)), x)))
    for angle in ANGLES:
        twist = np.r_[angle * AXIS, 1, -2, 0.5]
        exp, identity = both(twist.astype(dtype))
        assert exp[0].dtype == dtype
        assert_allclose(exp, exact_derivatives(twist), atol=tolerance, err_msg=str(angle))
        assert_allclose(identity, [twist, DIRECTION, np.zeros(6)], atol=tolerance, err_msg=str(angle))


@given(twists, twists)
def test_group_laws(x, y):
    a, b = se3.exp(x), se3.exp(y)
    assert_allclose(se3.compose(a, b), (expm(twist_matrix(x)) @ expm(twist_matrix(y)))[:3], atol=1e-12)
    assert_allclose(se3.compose(a, se3.inverse(a)), np.eye(3, 4), atol=1e-12)
    assert_allclose(se3.apply(a, se3.center(a)), 0, atol=1e-12)
    assert_allclose(se3.log(a), x, atol=1e-11)


def test_quaternions_agree_with_scipy_whatever_their_sign():
    rotations = Rotation.concatenate([Rotation.random(200, 0), Rotation.from_rotvec(np.pi * np.r_[np.eye(3), [AXIS]])])
    quaternions = np.roll(rotations.as_quat(), 1, 1)
    for scale in (1, -1, 3):
        assert_allclose(so3.from_quaternion(scale * quaternions), rotations.as_matrix(), atol=1e-14)
    assert_allclose(abs((so3.to_quaternion(rotations.as_matrix()) * quaternions).sum(1)), 1)
    assert_allclose(so3.exp(so3.log(rotations.as_matrix())), rotations.as_matrix(), atol=1e-14)


def test_projection_is_the_polar_factor():
    matrix = Rotation.random(20, 1).as_matrix() + np.random.default_rng(0).normal(0, 0.01, (20, 3, 3))
    u, _, vt = np.linalg.svd(matrix)
    assert_allclose(so3.project(matrix), u @ vt, atol=1e-13)
    assert so3.is_near_rotation(matrix).all()
    assert not so3.is_near_rotation(np.array([-np.eye(3), 2 * np.eye(3), np.zeros((3, 3))])).any()


def test_the_adjoint_moves_a_twist_from_the_right_to_the_left():
    pose, twist = se3.exp(np.array([0.3, -1, 0.5, 2, 1, -3])), np.array([0.2, 0.1, -0.4, 1, -2, 0.5])
    assert np.allclose(se3.compose(se3.exp(se3.adjoint(pose) @ twist), pose), se3.compose(pose, se3.exp(twist)))
