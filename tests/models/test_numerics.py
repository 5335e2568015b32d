"""Awkward scenes under default settings. They are padded to one shape, so that they share a compiled program."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxba
from jaxba import Status, se3, synthetic
from tests import reference

IMAGES, POINTS, ROWS = 12, 48, 260
BASE, TRUTH = reference.base(model="SIMPLE_PINHOLE")
BEST = reference.minimum(BASE)


def padded(scene):
    scene = scene if scene.weights is not None else scene.replace(weights=np.ones(len(scene.pixels)))
    return jaxba.pad(scene, images=IMAGES, cameras=IMAGES, points=POINTS, observations=ROWS)


def solve(scene, poses=(), points=(), cameras=(), **options):
    masks = (np.isin(np.arange(n), chosen) for n, chosen in ((IMAGES, poses), (POINTS, points), (IMAGES, cameras)))
    result = jaxba.solve(padded(scene), fixed=jaxba.Fixed(*masks), **options)
    return dataclasses.replace(result, solution=jaxba.unstack(jaxba.stack([result.solution]), [scene])[0])


@pytest.fixture(params=["auto", "float32"])
def precision(request):
    return request.param


def extended(scene, extrinsics=(), points=(), images=(), indices=(), pixels=None):
    """With more images, points and observations. New pixels are by default those of the start."""
    scene = scene.replace(
        extrinsics=np.r_[scene.extrinsics, np.reshape(extrinsics, (-1, 3, 4))],
        intrinsics=scene.intrinsics[np.arange(len(scene.extrinsics) + len(extrinsics)) % len(scene.extrinsics)],
        camera_index=None,
        distortion=None,
        image_size=None,
        points=np.r_[scene.points, np.reshape(points, (-1, 3))],
        image_index=np.r_[scene.image_index, np.int32(images)],
        point_index=np.r_[scene.point_index, np.int32(indices)],
        pixels=np.r_[scene.pixels, np.zeros((len(images), 2))],
    )
    old = len(scene.pixels) - len(images)
    return scene.replace(pixels=np.r_[scene.pixels[:old], scene.residuals()[old:] if pixels is None else pixels])


def reobserved(extrinsics, seed=0, **options):
    images, points = np.indices((len(extrinsics), 20)).reshape(2, -1)
    return synthetic.observe(extrinsics, TRUTH.points, images, points, model="SIMPLE_PINHOLE", seed=seed, **options)


def test_base_reaches_scipys_minimum(precision):
    result = solve(BASE, precision=precision)
    assert result.status is Status.CONVERGED
    assert reference.cost(result.solution) == pytest.approx(BEST, rel=1e-5)
    assert result.cost == pytest.approx(BEST, rel=2e-4)
    assert result.initial_cost == pytest.approx(reference.cost(BASE), rel=1e-5)
    assert result.rms_error == pytest.approx(np.sqrt(2 * BEST / len(BASE.pixels)), rel=1e-4)
    assert result.history.cost.shape == (101,)
    assert result.history.cost[0] == result.initial_cost
    assert (result.history.cost[result.iterations :] == result.cost).all()
    assert f"CONVERGED after {result.iterations} iterations" in str(result)
    assert jax.devices()[0].device_kind in str(result)


ADDITIONS = {
    "a one-view point": lambda: extended(BASE, points=[0.3, 0.2, 0.1], images=[0], indices=[20], pixels=[[600, 500]]),
    "a frame with no inliers": lambda: extended(BASE, BASE.extrinsics[:1], images=[5] * 4, indices=range(4)).replace(
        weights=np.r_[np.ones(len(BASE.pixels)), np.zeros(4)]
    ),
    "a frame with two inliers": lambda: extended(BASE, BASE.extrinsics[:1], images=[5, 5], indices=[0, 1]),
}


@pytest.mark.parametrize("name", ADDITIONS)
def test_what_adds_no_constraint_leaves_the_minimum(name, precision):
    result = solve(ADDITIONS[name](), precision=precision)
    assert result.converged
    assert reference.cost(result.solution) == pytest.approx(BEST, rel=1e-4)
    assert result.rms_error < 1


def test_unobserved_values_are_neither_checked_nor_changed(precision):
    scene = extended(BASE, [np.zeros((3, 4)), np.full((3, 4), np.nan)], [[np.nan] * 3, [1e30, 0.1, np.inf]])
    result = solve(scene, precision=precision)
    assert result.converged
    assert reference.cost(result.solution) == pytest.approx(BEST, rel=1e-5)
    assert_array_equal(result.solution.extrinsics[5:], scene.extrinsics[5:])
    assert_array_equal(result.solution.calibration[5:], scene.calibration[5:])
    assert_array_equal(result.solution.points[20:], scene.points[20:])


def test_a_point_1e8_baselines_away(precision):
    start, truth = synthetic.sequence(5, 20, track_length=5, model="SIMPLE_PINHOLE")
    far = {"points": [[1e7, 0, 1e8]], "images": range(5), "indices": [20] * 5}
    truth = extended(truth, **far)
    result = solve(extended(start, **far, pixels=truth.pixels[-5:]), precision=precision)
    assert result.converged
    assert result.behind == 0
    assert reference.cost(result.solution) <= 1.0001 * solve(truth).cost < reference.cost(truth)


def test_each_disconnected_part_converges_in_its_own_frame(precision):
    other = reference.transformed(BASE, 3, (0, 1, 0), (50, 0, 0))
    scene = extended(BASE, other.extrinsics, other.points, BASE.image_index + 5, BASE.point_index + 20, BASE.pixels)
    result, alone = solve(scene, poses=[0], precision=precision), solve(other).solution
    assert result.converged
    assert reference.cost(result.solution) == pytest.approx(2 * BEST, rel=1e-5)
    assert_allclose(result.solution.points[20:], alone.points, atol=2e-3)


@pytest.mark.parametrize("layout", ["general", "first two coincident", "pure rotation"])
def test_the_solution_is_in_the_callers_frame_and_scale(layout, precision):
    poses = TRUTH.extrinsics.copy()
    turned = reference.move_poses(poses[[0] * 5], np.outer(range(5), [0.03, 0.04, 0.1, 0, 0, 0]))
    count = {"general": 0, "first two coincident": 2, "pure rotation": 5}[layout]
    poses[:count] = turned[:count]
    start, truth = reobserved(poses, perturbation=0.3)
    solution = solve(start, cameras=range(5), precision=precision).solution
    given, found = reference.centers(start.extrinsics), reference.centers(solution.extrinsics)
    assert reference.cost(solution) < reference.cost(truth)
    assert_allclose(found.mean(0), given.mean(0), atol=1e-6)
    assert jaxba.metrics.rotation_error(solution.extrinsics[..., :3], start.extrinsics[..., :3]).max() < 0.02
    if layout == "pure rotation":
        assert np.mean(1 / solution.depths()) == pytest.approx(np.mean(1 / start.depths()), rel=0.02)
    else:
        assert found.var(0).sum() == pytest.approx(given.var(0).sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("poses", "points"), [([], []), ([2], []), ([], [3]), ([], [3, 4]), ([2], [3]), ([0, 1], []), ([], [3, 4, 5, 6])]
)
def test_the_gauge_is_a_function_of_the_input_and_adds_no_constraint(poses, points):
    """Paths with different damping wander differently along the gauge."""
    a, b = (solve(BASE, poses, points, method=jaxba.LevenbergMarquardt(x), tolerance=1e-14) for x in (1e-7, 10.0))
    assert_allclose(a.solution.points, b.solution.points, atol=1e-6)
    assert_allclose(a.solution.extrinsics, b.solution.extrinsics, atol=1e-6)
    assert reference.cost(a.solution) == pytest.approx(a.cost, rel=1e-9)
    assert (a.cost == pytest.approx(BEST, rel=1e-7)) == (6 * len(poses) + 3 * len(points) < 7)


@given(*(st.sets(st.integers(0, n - 1)) | st.just(range(n)) for n in (5, 20, 5)))
def test_fixed_values_come_back_bit_for_bit(poses, points, cameras):
    poses, points, cameras = list(poses), list(points), list(cameras)
    result = solve(BASE, poses, points, cameras, precision="float32")
    assert result.converged
    assert reference.cost(result.solution) == pytest.approx(result.cost, rel=2e-4)
    assert_array_equal(result.solution.extrinsics[poses], BASE.extrinsics[poses])
    assert_array_equal(result.solution.points[points], BASE.points[points])
    assert_array_equal(result.solution.intrinsics[cameras], BASE.intrinsics[cameras])
    assert_array_equal(result.solution.intrinsics[:, :, 2], BASE.intrinsics[:, :, 2])


@given(st.integers(0, 2**31), st.floats(-6, 6))
def test_order_and_units_do_not_matter_and_the_cost_never_rises(seed, exponent):
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(BASE.pixels))
    scene = BASE.replace(**{name: getattr(BASE, name)[order] for name in ("pixels", "image_index", "point_index")})
    change = 10**exponent, rng.normal(size=3), 10**exponent * rng.normal(0, 30, 3)
    result = solve(reference.transformed(scene, *change), precision="float32")
    assert (np.diff(result.history.cost) <= 0).all()
    assert_allclose(
        result.solution.points, reference.transformed(solve(BASE).solution, *change).points, atol=1e-3 * change[0]
    )


@pytest.mark.slow
def test_georeferenced_scenes_keep_their_accuracy_even_under_jit_without_x64(tmp_path):
    far = reference.transformed(BASE, shift=(6.4e6, -2e5, 1e6))
    result = solve(far, poses=[0], precision="float32")
    assert reference.cost(result.solution) == pytest.approx(BEST, rel=1e-5)
    assert_array_equal(result.solution.extrinsics[0], far.extrinsics[0])

    jaxba.save(far, tmp_path / "far.txt")
    result = jax.jit(jaxba.solve, static_argnames="max_iterations")(
        jaxba.load(tmp_path / "far.txt"), fixed=jaxba.Fixed(distortion=True)
    )
    jaxba.save(result.solution, tmp_path / "solved.txt")
    for solution in (result.solution, jaxba.load(tmp_path / "solved.txt")):
        assert reference.cost(solution) == pytest.approx(BEST, rel=1e-4)
        assert_allclose(solution.points, far.points, atol=0.5)

    for scale in (1e-6, 1e6):
        jaxba.save(reference.transformed(BASE, scale), tmp_path / "scaled.txt")
        result = jax.jit(jaxba.solve, static_argnames="max_iterations")(
            jaxba.load(tmp_path / "scaled.txt"), fixed=jaxba.Fixed(distortion=True)
        )
        assert reference.cost(result.solution) == pytest.approx(BEST, rel=1e-4)


@given(st.integers(0, 2**31), st.floats(-6, 6))
def test_padding_does_not_matter_whatever_it_holds(seed, exponent):
    rng, scene = np.random.default_rng(seed), reference.transformed(BASE, 10**exponent)
    junk = 10 ** rng.uniform(-9, 9) * rng.normal(size=(rng.integers(POINTS - 20), 3))
    rows = rng.integers(50)
    more = extended(
        scene, (), junk, rng.integers(5, size=rows), rng.integers(20, size=rows), rng.normal(size=(rows, 2))
    )
    result = solve(more.replace(mask=np.arange(len(more.pixels)) < len(BASE.pixels)), precision="float32")
    assert_allclose(result.solution.points[:20], 10**exponent * solve(BASE).solution.points, atol=1e-3 * 10**exponent)


@pytest.mark.slow
def test_much_padding_does_not_hold_points_away_from_cameras():
    small = reference.transformed(BASE, 1e-6)
    result = jaxba.solve(jaxba.pad(small, points=2500), precision="float32")
    assert result.cost == pytest.approx(BEST, rel=2e-4)


@pytest.mark.parametrize("seed", range(5))
def test_no_step_gains_by_pushing_a_point_behind_a_camera(seed):
    """The new point's pixels are those of a point behind both its cameras, which would fit them exactly."""
    rng, poses = np.random.default_rng(seed), TRUTH.extrinsics[[0, 0]].copy()
    poses[1, :, 3] += (0.3, 0, 0.05)
    front, behind = se3.apply(se3.inverse(poses[0]), np.array([[0.1, 0, 1], [0, 0, -2]]) + rng.normal(0, 0.1, (2, 3)))
    pixels = extended(BASE, poses, behind, [5, 6], [20, 20]).pixels[-2:]
    result = solve(extended(BASE, poses, front, [5, 6], [20, 20], pixels), poses=[5, 6], cameras=[5, 6])
    assert result.behind == 0
    assert (result.solution.depths() > 0).all()
    assert (result.solution.residuals()[:-2] ** 2).sum() / 2 == pytest.approx(BEST, rel=1e-2)


def test_observations_that_start_behind_a_camera_count():
    scene = extended(
        BASE,
        points=se3.apply(se3.inverse(BASE.extrinsics[0]), np.array([0.1, 0, -2])),
        images=[0],
        indices=[20],
        pixels=[[0, 0]],
    )
    result = solve(scene, points=[20], poses=[0], cameras=[0])
    assert result.behind == 1
    assert result.cost == pytest.approx(reference.cost(result.solution))
    assert "1 observation" in str(result)


@pytest.mark.parametrize("jitter", [0, 1e-9, 1e-4])
def test_points_that_start_on_a_cameras_axis(jitter, precision):
    """That camera's distance, roll and focal length then hardly change any pixel."""
    ahead = np.array([0, 0, 9]) + np.random.default_rng(0).normal(0, jitter, (20, 3))
    result = solve(BASE.replace(points=se3.apply(se3.inverse(BASE.extrinsics[2]), ahead)), precision=precision)
    assert result.status is Status.CONVERGED
    assert reference.cost(result.solution) == pytest.approx(BEST, rel=1e-4)


def test_a_clamped_diagonal_does_not_pass_for_convergence():
    factor = jaxba.Factor(far_off, (jaxba.Slot("x", np.arange(1)),))
    result = jaxba.solve(jaxba.Problem({"x": jaxba.Variable(np.zeros((1, 1)))}, (factor,)))
    assert result.solution.values["x"] == pytest.approx(1e9)


def far_off(x):
    return 1e-9 * x - 1


def circle_with(more_poses=(), more_points=()):
    """Ten cameras that see 20 points. Further cameras see only the further points, which the first ones see too."""
    truth = synthetic.tracks(10, 20)[1]
    poses, points = (
        np.r_[truth.extrinsics, np.reshape(more_poses, (-1, 3, 4))],
        np.r_[truth.points, np.reshape(more_points, (-1, 3))],
    )
    image, point = np.indices((len(poses), len(points)))
    seen = np.where(point < 20, (image < 10) & ((image + point) % 3 > 0), (image >= 10) | (image % 3 == 0))
    return synthetic.observe(poses, points, *np.nonzero(seen), model="SIMPLE_PINHOLE", perturbation=0.2)[0]


@pytest.mark.parametrize("distance", [1e3, 1e6])
def test_stray_cameras_leave_the_others_in_place(distance):
    rng = np.random.default_rng(0)
    strays = se3.from_center(np.tile(np.eye(3), (2, 1, 1)), distance * rng.normal((0, 0, 1), 0.1, (2, 3)))
    start = circle_with(strays, distance * rng.uniform((-0.3, -0.3, 1.8), (0.3, 0.3, 2.2), (14, 3)))
    result = solve(start, cameras=range(IMAGES))
    given, found = (reference.centers(x.extrinsics)[:10] for x in (start, result.solution))
    assert result.rms_error < 0.7
    assert_allclose(found.mean(0), given.mean(0), atol=1e-6)
    assert abs(found - given).max() < 0.1


def test_a_camera_that_the_solve_brings_back_leaves_the_others_in_place():
    start = circle_with()
    moved = start.replace(
        extrinsics=reference.move_poses(start.extrinsics, np.outer(np.arange(10) == 4, [0, 0, 0, 0, 0, 6]))
    )
    a, b = (solve(x, cameras=range(IMAGES)).solution for x in (start, moved))
    assert abs(a.points - b.points).max() < 0.02


def zoomed(zoom):
    """The base scene from this many times farther off, a few pixels from its minimum."""
    poses, rng = TRUTH.extrinsics * [[1] * 4, [1] * 4, [1, 1, 1, zoom]], np.random.default_rng(0)
    far = TRUTH.replace(extrinsics=poses, intrinsics=TRUTH.intrinsics * [[zoom, 1, 1], [1, zoom, 1], [1, 1, 1]])
    far = far.replace(pixels=far.pixels + far.residuals() + rng.normal(0, 0.5, (100, 2)))
    return far.replace(points=far.points + rng.normal(0, 0.03, (20, 3))), far


def test_a_long_lens_converges():
    start, truth = zoomed(1e3)
    result = solve(start, cameras=range(5))
    assert result.converged
    assert result.cost <= solve(truth, cameras=range(5), tolerance=1e-12).cost * 1.0001 < reference.cost(truth)


def two_parts(distance):
    other = reference.transformed(BASE, shift=(distance, 0, 0))
    return extended(BASE, other.extrinsics, other.points, BASE.image_index + 5, BASE.point_index + 20, BASE.pixels)


@pytest.mark.parametrize("distance", [1e4, 1e6])
def test_rounding_that_swamps_the_residuals_is_no_exact_fit(distance):
    result = solve(two_parts(distance), precision="float32")
    assert not result.converged
    assert result.cost == pytest.approx(reference.cost(result.solution), rel=1e-6)
    assert result.cost <= reference.cost(two_parts(distance)) * (1 + 1e-6)


@pytest.mark.slow
def test_auto_goes_on_in_float64_and_rescores_what_float32_input_gets_back():
    result = solve(reference.single(two_parts(30)))
    assert result.converged
    assert result.cost == pytest.approx(reference.cost(result.solution), rel=1e-6)
    for _ in range(3):  # from the minimum, rounding the result could only lose
        before, result = reference.cost(result.solution), solve(result.solution)
        assert result.converged
        assert reference.cost(result.solution) <= before

    far = jaxba.pad(two_parts(1e4), observations=10_001)
    whole = jaxba.solve(far)
    assert (whole.status, whole.precision) == (Status.CONVERGED, "float64")
    assert reference.cost(whole.solution) == pytest.approx(2 * BEST, rel=1e-5)
    assert (np.diff(whole.history.cost) <= 0).all()
    result = None
    for _ in range(30):  # a stage that ends with the call is not lost
        result = result if result and result.converged else jaxba.solve(far, max_iterations=1, resume=result)
    assert result.cost == pytest.approx(whole.cost, rel=1e-5)


def test_rows_of_no_weight_do_not_spoil_an_exact_fit():
    exact = reobserved(TRUTH.extrinsics, noise=0)[1]
    wrong = np.arange(100) % 9 == 0
    assert (
        solve(exact.replace(pixels=exact.pixels + 50 * wrong[:, None], weights=1.0 - wrong)).status is Status.EXACT_FIT
    )


def test_statuses_are_distinct_and_true():
    exact = reobserved(TRUTH.extrinsics, noise=0)[1]
    for precision in ("auto", "float32"):
        assert solve(exact, precision=precision).status is Status.EXACT_FIT
    limited = solve(BASE, precision="float32", tolerance=1e-12)
    assert (limited.status, limited.converged, limited.usable) == (Status.PRECISION_LIMIT, False, True)
    assert reference.cost(limited.solution) == pytest.approx(BEST, rel=1e-5)

    stiff = jaxba.LevenbergMarquardt(1e16)
    assert solve(BASE, method=stiff, max_iterations=3).status is Status.MAX_ITERATIONS
    assert solve(BASE, method=stiff).cost == pytest.approx(BEST, rel=1e-5)

    untouched = solve(BASE, max_iterations=0)
    assert (untouched.status, untouched.iterations) == (Status.MAX_ITERATIONS, 0)
    assert_array_equal(untouched.solution.extrinsics, BASE.extrinsics)


def test_resuming_follows_the_same_path():
    options = {"fixed": jaxba.Fixed(*(np.zeros(n, bool) for n in (IMAGES, POINTS, IMAGES)))}
    options["plan"] = jaxba.plan(padded(BASE))
    whole, result = jaxba.solve(padded(BASE), **options), None
    while result is None or result.status == Status.MAX_ITERATIONS:
        result = jaxba.solve(padded(BASE), max_iterations=1, resume=result, **options)
    assert (result.status, result.iterations, result.initial_cost) == (
        whole.status,
        whole.iterations,
        whole.initial_cost,
    )
    assert_allclose(result.history.cost, whole.history.cost[: whole.iterations + 1], rtol=1e-3)
    assert_allclose(result.solution.points, whole.solution.points, atol=1e-5)


def test_a_plan_for_other_indices_is_refused():
    options = {"fixed": jaxba.Fixed(*(np.zeros(n, bool) for n in (IMAGES, POINTS, IMAGES)))}
    with pytest.raises(ValueError, match="plan is for other indices"):
        jaxba.solve(padded(BASE), plan=jaxba.plan(padded(BASE.replace(image_index=BASE.image_index[::-1]))), **options)


def test_a_point_at_depth_zero_is_named():
    with np.errstate(all="ignore"):
        scene = extended(BASE, [np.eye(3, 4)], [1, 1, 0], [5], [20], [[0, 0]])
    with pytest.raises(ValueError, match=f"observation {len(BASE.pixels)}: its point is at depth 0"):
        solve(scene)


def test_new_data_masks_indices_and_settings_do_not_recompile(compilations):
    solve(BASE)
    compilations.clear()
    other, _ = synthetic.collection(7, 30, model="SIMPLE_PINHOLE", seed=3)
    assert solve(other, poses=[1], tolerance=1e-5, max_iterations=60, method=jaxba.LevenbergMarquardt(0.1)).converged
    assert not compilations
