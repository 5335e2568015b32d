import dataclasses

import numpy as np
import pytest

import jaxba

torch = pytest.importorskip("torch")
layers, dense_layers = (pytest.importorskip(name) for name in ("jaxba.torch", "benchmarks.dense_layers"))

PRECISIONS = [(torch.float64, 1e-6), pytest.param(torch.float32, 1e-3, marks=pytest.mark.slow)]


def changed(arguments, name, index, value):
    with torch.no_grad():
        arguments[name][index] = value


def awkward_patches(dtype):
    """With each of DPVO's masks and clamps at work, a patch without edges, and a camera for each frame."""
    given = dense_layers.dpvo_arguments(5, 12, dtype)
    kept = given["kk"] != 7
    given |= {name: given[name][kept] for name in ("ii", "jj", "kk")}
    given |= {name: given[name][:, kept].detach().requires_grad_() for name in ("targets", "weights")}
    given["lmbda"] = torch.linspace(1e-4, 1, 59, dtype=dtype).requires_grad_()
    given["bounds"] = [5, 3, 150, 110]
    changed(given, "targets", (0, 8), 300)
    changed(given, "patches", (0, 3, 2), 9.9)
    changed(given, "patches", (0, 7, 2), 20)
    changed(given, "patches", (0, 9, 2), 1e-3)
    changed(given, "patches", (0, 11, 2, 0, 0), 0.9)
    changed(given, "weights", (0, slice(100, 105)), 0)
    changed(given, "intrinsics", (0, 2), torch.tensor([123, 118, 81, 59]))
    changed(given, "poses", (0, 3, slice(3, 7)), -given["poses"][0, 3, 3:].detach())
    return given


def awkward_maps(dtype):
    """With stereo edges, a frame that hosts nothing, and DROID's mask and clamps at work."""
    given = dense_layers.droid_arguments(4, (6, 8), 10, dtype)
    given["ii"] = torch.tensor([0, 1, 1, 2, 2, 2, 0, 1, 2, 2])
    given["eta"] = given["eta"][:, :3].detach().requires_grad_()
    assert (given["ii"] == given["jj"]).any()
    changed(given, "disps", (0, 0, 0, slice(3)), torch.tensor([0, 11, 9]))
    changed(given, "disps", (0, 3, 0, slice(2)), torch.tensor([0, 11]))
    changed(given, "weight", (0, slice(None), 2, 2), 0)
    changed(given, "intrinsics", (0, 2), torch.tensor([8.3, 7.9, 4.1, 2.8]))
    return given


CASES = {
    "dpvo_ba": (awkward_patches, ("poses", "patches")),
    "droid_ba": (awkward_maps, ("poses", "disps")),
    "droid_moba": (awkward_maps, ("poses",)),
}


def values_and_gradients(layer, given, moved, steps):
    state = {}
    for _ in range(steps):
        results = layer(**given | state)
        state = dict(zip(moved, results if isinstance(results, tuple) else [results]))
    random = torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=random)).sum() for x in state.values())
    learned = {name: x for name, x in given.items() if torch.is_tensor(x) and x.requires_grad}
    gradients = torch.autograd.grad(loss, list(learned.values()), allow_unused=True, materialize_grads=True)
    return state | {f"gradient to {name}": x for name, x in zip(learned, gradients)}


def assert_matches(name, given, steps, tolerance):
    ours, theirs = (
        values_and_gradients(getattr(x, name), given, CASES[name][1], steps) for x in (layers, dense_layers)
    )
    for key, expected in theirs.items():
        assert ours[key].dtype == expected.dtype
        assert (ours[key] - expected).abs().max() <= tolerance * expected.abs().max(), key


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_the_published_step(name, dtype, tolerance):
    for steps in (1, 2):
        assert_matches(name, CASES[name][0](dtype), steps, tolerance)


@pytest.mark.slow
def test_the_structure_alone():
    given = awkward_patches(torch.float64) | {"structure_only": True}
    assert_matches("dpvo_ba", given, 1, 1e-6)


def test_frames_and_patches_beyond_the_graph_are_returned_as_they_are():
    given = awkward_patches(torch.float64)
    longer = {name: given[name].repeat(1, 400, *[1] * (given[name].ndim - 2)) for name in ("poses", "intrinsics")}
    (poses, patches), expected = layers.dpvo_ba(**given | longer), layers.dpvo_ba(**given)
    assert torch.equal(poses[:, :5], expected[0]) and torch.equal(patches, expected[1])
    assert torch.equal(poses[:, 5:], longer["poses"][:, 5:])


@pytest.mark.slow
def test_a_batch_with_different_graphs_equals_its_members_and_keeps_a_bad_one_apart():
    members = [dense_layers.droid_arguments(4, (6, 8), 10, torch.float64, seed) for seed in range(3)]
    members[1] |= {name: members[1][name].flip(0) for name in ("jj", "ii")}
    members[1] |= {name: members[1][name].flip(1) for name in ("target", "weight")}
    changed(members[2], "target", (0, 3, 1, 1), np.nan)
    floats = ("target", "weight", "eta", "poses", "disps", "intrinsics")
    batch = {name: torch.cat([x[name].detach() for x in members]) for name in floats}
    batch |= {name: torch.stack([x[name] for x in members]) for name in ("ii", "jj")}
    batch["ii"][1, :2] = -1
    members[1] |= {name: members[1][name][2:] for name in ("jj", "ii")}
    members[1] |= {name: members[1][name][:, 2:] for name in ("target", "weight")}
    results = layers.droid_ba(**batch, fixedp=2)
    for number in (0, 1):
        for ours, expected in zip(results, dense_layers.droid_ba(**members[number])):
            assert torch.allclose(ours[number], expected[0], atol=1e-9)
    assert results[1][2].isnan().all()


@pytest.mark.slow
def test_the_focal_length_and_the_scale_are_recovered():
    given = {name: x.detach() if torch.is_tensor(x) else x for name, x in dense_layers.dpvo_arguments(6, 40).items()}
    truth = jaxba.synthetic.patches(6, 40)[1]
    given["intrinsics"] = given["intrinsics"][:, 0] * torch.tensor([1.05, 1.05, 1, 1])
    measured = {"measured_depths": torch.tensor(1.2 / truth.inverse_depths)[None], "depth_sigma": 0.05}
    for _ in range(15):
        results = layers.dpvo_ba(**given | {"ep": 1e-3}, refine_focal=True, **measured)
        given |= dict(zip(("poses", "patches", "intrinsics"), results))
    assert np.allclose(given["intrinsics"][0], truth.calibration, rtol=0.01)
    baselines = [
        np.linalg.norm(np.diff(x, axis=0), axis=1).sum() for x in (given["poses"][0, :, :3], truth.extrinsics[..., 3])
    ]
    assert baselines[0] / baselines[1] == pytest.approx(1.2, abs=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jj": torch.full((10,), 4)}, "jj holds 4, outside 0 to 3"),
        ({"jj": torch.zeros(9, dtype=int)}, "jj must have shape"),
        ({"eta": torch.ones(1, 2, 6, 8)}, "eta must be a number or have shape"),
        ({"poses": torch.ones(1, 4, 3, 4)}, r"poses must have shape \[batch, frames, 7\]"),
        ({"rig": 2}, "rig must be 1"),
        ({"measured_depths": torch.ones(1, 4, 6, 8)}, "needs depth_sigma"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        layers.droid_ba(**awkward_maps(torch.float32) | change)


@pytest.mark.slow
def test_a_plain_call_on_a_depth_scene_takes_the_same_step():
    scene, given = jaxba.synthetic.patches(5, 12)[0], dense_layers.dpvo_arguments(5, 12, torch.float64)
    scene = dataclasses.replace(scene, information=given["weights"][0].detach().numpy())
    poses, patches = (x[0].detach().numpy() for x in dense_layers.dpvo_ba(**given))
    moved = jaxba.dpvo_step(scene, damping=given["ep"], bounds=given["bounds"])
    assert np.allclose(moved.extrinsics[..., 3], poses[:, :3], rtol=0, atol=1e-9)
    assert np.allclose(moved.inverse_depths, patches[:, 2, 0, 0], rtol=0, atol=1e-9)
    with pytest.raises(ValueError, match=r"observation 0: its information .* is not positive"):
        jaxba.dpvo_step(dataclasses.replace(scene, information=-scene.information))


@pytest.mark.slow
def test_a_plain_call_takes_droids_step():
    scene, given = (
        jaxba.synthetic.depth_maps(4, (6, 8), edges=10)[0],
        dense_layers.droid_arguments(4, (6, 8), 10, torch.float64),
    )
    weight, eta = (given[name][0].detach().numpy() for name in ("weight", "eta"))
    poses, disps = (x[0].detach().numpy() for x in dense_layers.droid_ba(**given))
    moved = jaxba.droid_step(
        dataclasses.replace(scene, information=weight), eta, fixed=jaxba.Fixed(poses=np.arange(4) < 2)
    )
    assert np.allclose(moved.extrinsics[..., 3], poses[:, :3], rtol=0, atol=1e-9)
    assert np.allclose(moved.inverse_depths, disps, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_whole_solve_takes_a_camera_for_each_frame_and_measured_depths():
    start, truth = jaxba.synthetic.depth_maps(4, (6, 8), edges=10, noise=0)
    arrays = start.extrinsics, np.tile(start.intrinsics, (4, 1, 1)), start.inverse_depths, start.hosts, start.targets
    measured = {"measured_depths": torch.tensor(1.2 / truth.inverse_depths), "depth_sigma": 0.1}
    solution = layers.solve_depth_maps(*map(torch.tensor, (*arrays, start.pixels)), **measured)
    assert solution.intrinsics.shape == (4, 3, 3)
    assert np.allclose(1.2 * solution.inverse_depths.numpy(), truth.inverse_depths, rtol=1e-3)
