import jax
import numpy as np
import pycolmap
import pytest
from numpy.testing import assert_allclose

from jaxba.edges.formats.colmap.records import to_calibration
from jaxba.geometry.cameras import CAMERA_MODELS, COLMAP_MODELS, MixedModel
from tests import reference


@pytest.mark.parametrize(
    ("name", "calibration", "pixel"),
    [
        ("SIMPLE_PINHOLE", [100, 100, 5, 7], [35, -33]),
        ("PINHOLE", [100, 200, 5, 7], [35, -73]),
        ("SIMPLE_RADIAL", [100, 100, 5, 7, 0.4], [38, -37]),
        ("RADIAL", [100, 100, 5, 7, 0.4, -0.8], [36.5, -35]),
    ],
)
def test_a_worked_example_both_ways(x64, name, calibration, pixel):
    model, calibration = CAMERA_MODELS[name], np.float64(calibration)
    assert_allclose(model.project(calibration, np.array([0.6, -0.8, 2])), pixel)
    assert_allclose(model.unproject(calibration, np.float64(pixel)), [0.3, -0.4, 1])


def colmap_camera(model, rng):
    camera = pycolmap.Camera.create_from_model_id(
        1, pycolmap.CameraModelId(COLMAP_MODELS.index(model)), 900.0, 1280, 960
    )
    parameters = camera.params.copy()
    parameters[camera.focal_length_idxs()] += rng.uniform(-30, 30, len(camera.focal_length_idxs()))
    special = {"FOV": [0.7], "EUCM": [0.6, 1.1]}
    parameters[camera.extra_params_idxs()] = special.get(model.name, rng.normal(0, 0.01, len(model.distortion)))
    camera.params = parameters
    assert camera.model.name == model.name
    return camera, to_calibration(model, parameters)


def directions(model, rng):
    """On the axis, near it and far from it."""
    xy = rng.uniform(-1, 1, (200, 2)) * np.r_[0, np.geomspace(1e-9, 0.7, 99), np.full(100, 0.7)][:, None]
    points = np.column_stack([xy, np.ones(200)]) * rng.uniform(1, 9, (200, 1))
    return np.r_[points, rng.normal(size=(50, 3))] if model.lens.panoramic else points


@pytest.mark.parametrize("model", COLMAP_MODELS, ids=lambda model: model.name)
def test_projection_agrees_with_colmap_and_unprojection_undoes_it(x64, model):
    rng = np.random.default_rng(0)
    (camera, calibration), points = colmap_camera(model, rng), directions(model, rng)
    pixels = model.project(calibration, points)
    assert_allclose(pixels, camera.img_from_cam(points), atol=1e-9, rtol=0)
    rays = jax.jit(model.unproject)(calibration, pixels)
    assert_allclose(rays * model.depth(calibration, points)[:, None], points, atol=1e-7)


def test_derivatives_on_the_axis_are_right_in_every_model_of_a_mixture(x64):
    mixed, rng = MixedModel.of(COLMAP_MODELS), np.random.default_rng(1)
    derivative = jax.jit(jax.jacrev(mixed.project, 1))
    for number, model in enumerate(mixed.members):
        camera, own = colmap_camera(model, rng)
        calibration, point = np.r_[own, np.zeros(16 - len(own)), number], np.array([0, 0, 2.0])
        expected = reference.jacobian(lambda step, c=camera, x=point: c.img_from_cam(x + step), 3)
        assert_allclose(derivative(calibration, point), expected, atol=1e-5)


def test_a_panorama_wraps_around():
    model = CAMERA_MODELS["EQUIRECTANGULAR"]
    calibration, behind = to_calibration(model, np.array([360.0, 180])), np.array([np.tan(np.pi / 180), 0, -1])
    assert_allclose(model.residual(calibration, behind, np.array([1.0, 90])), [-2, 0], atol=1e-9)


def test_second_derivatives_on_the_axis_of_a_fisheye():
    model = CAMERA_MODELS["OPENCV_FISHEYE"]
    (camera, calibration), point = colmap_camera(model, np.random.default_rng(2)), np.array([0, 0, 2.0])
    expected = reference.jacobian(
        lambda a: reference.jacobian(lambda b: camera.img_from_cam(point + a + b), 3, 1e-3), 3, 1e-3
    )
    for x64 in (False, True):
        with jax.enable_x64(x64):
            assert_allclose(jax.jit(jax.hessian(model.project, 1))(calibration, point), expected, atol=1e-2)
