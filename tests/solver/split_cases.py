"""Runs in processes of its own, since JAX fixes its devices at the start. Prints what `test_split.py` checks."""

import gc
import json
import re
import sys

import jax
import numpy as np

import jaxba
from jaxba import synthetic
from tests import reference


def difference(a, b):
    return float(abs(np.asarray(a) - b).max() / abs(np.asarray(b)).max())


def compare(model, **options):
    one, many = (jaxba.solve(model, tolerance=1e-12, devices=d, **options) for d in (None, jax.device_count()))
    fields = zip(*(x.solution.to_problem().values.values() for x in (many, one)))
    return [difference(many.cost, one.cost), *(difference(*pair) for pair in fields), float(not many.converged)]


def gradients(scene, devices, **options):
    def loss(pixels, extrinsics, scene, plan):
        result = jaxba.solve(scene.replace(pixels=pixels, extrinsics=extrinsics), plan=plan, **options)
        return (result.solution.extrinsics**3).sum() + (result.solution.points**3).mean() + result.cost / 100

    arguments = scene.pixels, scene.extrinsics, scene, jaxba.plan(scene, devices=devices)
    return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(*arguments))


def implicit(split=True):
    scene, devices = synthetic.collection(6, 101, outliers=0.05)[0], jax.device_count() if split else None
    found = gradients(scene, devices, loss=jaxba.Cauchy(3.0), tolerance=1e-12, linear_solver="pcg")
    return [np.asarray(x).tolist() for x in found]


def unrolled():
    options = {"gradient": jaxba.Unrolled(2), "fixed": jaxba.Fixed(intrinsics=True)}
    many, one = (gradients(synthetic.tracks(4, 30)[0], d, **options) for d in (jax.device_count(), None))
    return list(map(difference, many, one))


def priors():
    scene, truth = synthetic.collection(6, 101, shared_camera=True)
    known = jaxba.priors.point(np.array([2, 7, 50]), truth.points[[2, 7, 50]], sigma=0.1)
    located = jaxba.priors.position(np.array([1]), reference.centers(truth.extrinsics)[1:2], sigma=0.1)
    return compare(scene.replace(priors=[known, located]))


def rig():
    scene, truth = synthetic.collection(6, 101)
    mounts = jaxba.se3.retract(np.tile(np.eye(3, 4), (2, 1, 1)), np.outer([0, 1], [0, 0.1, 0, 1, 0, 0]))
    frames, sensors = np.divmod(np.arange(6), 2)
    poses = jaxba.se3.compose(mounts[sensors], truth.extrinsics[::2][frames])
    scene, _ = synthetic.observe(poses, truth.points, scene.image_index, scene.point_index)
    scene = scene.replace(
        cam_from_rig=mounts, frame_index=frames, sensor_index=sensors, extrinsics=scene.extrinsics[::2]
    )
    return compare(scene, fixed=jaxba.Fixed(points=np.arange(101) == 7, intrinsics=True))


def depth():
    return compare(synthetic.depth_maps(4, (5, 7), edges=10)[0])


def sparse():
    scene, _ = synthetic.sequence(40, 801)
    twice = np.r_[: len(scene.pixels), 5, 900]
    scene = scene.replace(**{name: getattr(scene, name)[twice] for name in ("pixels", "image_index", "point_index")})
    return compare(scene, linear_solver="sparse", fixed=jaxba.Fixed(intrinsics=True))


def traffic():
    """The shapes that the compiled PCG loop exchanges, and each device's share of the arguments."""
    scene = reference.single(synthetic.collection(60, 5000)[0])
    plan = jaxba.plan(scene, devices=jax.device_count())
    found = {}

    def spy(compiled, *_):
        found["arguments"] = compiled.memory_analysis().argument_size_in_bytes / len(scene.pixels)
        found["exchanged"] = exchanged_per_step(compiled.as_text())

    from benchmarks.census import exchanged_per_step

    jaxba.solver.programs.store.check_fits = spy
    result = jaxba.solve(scene, plan=plan)
    shuffled = scene.replace(point_index=(scene.point_index + 1) % 5000)
    try:
        jaxba.solve(shuffled, plan=plan)
    except ValueError as error:
        found["refusal"] = re.sub(".*, or ", "", str(error))
    return found | {
        "cost": difference(result.cost, reference.cost(result.solution)),
        "converged": bool(result.converged),
    }


if __name__ == "__main__":
    gc.set_threshold(200_000, 50, 1000)
    cases, devices, *cluster = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    jax.config.update("jax_enable_x64", True)
    if cluster:
        jax.distributed.initialize(cluster[0], 2, int(cluster[1]), coordinator_bind_address=cluster[0])
    print(json.dumps({case: globals()[case]() for case in cases.split(",")}))
