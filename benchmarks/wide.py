"""Times wide factors against plain BA: a dense prior on 10 poses, and a feature-metric error with 128 channels.

First calls run in new processes, in turns. Warm solves are three iterations.
"""

import argparse
import dataclasses
import functools
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxba
from benchmarks.timing import in_turns
from jaxba import se3, so3

CHANNELS = 128
RNG = np.random.default_rng(0)


def dense_prior(*arguments):
    """As marginalising leaves it: a square root of information, times how far the poses are from where they were."""
    *poses, (means, root) = arguments
    errors = se3.compose(jnp.stack(poses), se3.inverse(means))
    return root @ jnp.concatenate([so3.log(errors[..., :3]), errors[..., 3]], 1).ravel()


def feature_error(pose, camera, point, data, feature_map):
    """Samples a map bilinearly where the point projects, relative to where it was observed."""
    local = se3.apply(pose, point)
    place = jnp.clip((camera[:2] * local[:2] / local[2] + camera[2:4] - data["pixel"]) / 8 + 7.5, 0, 14.999)
    (x, y), corner = place % 1, place.astype(np.int32)
    patch = jax.lax.dynamic_slice(feature_map, (corner[1], corner[0], np.int32(0)), (2, 2, CHANNELS))
    return (
        (1 - y) * ((1 - x) * patch[0, 0] + x * patch[0, 1])
        + y * ((1 - x) * patch[1, 0] + x * patch[1, 1])
        - data["seen"]
    )


def problem_of(kind, points):
    scene = jaxba.synthetic.collection(10, points, model="PINHOLE")[0]
    problem = scene.to_problem()
    plain = problem.factors[0]
    if kind == "dense prior":
        data = scene.extrinsics[None], RNG.normal(size=(1, 60, 60))
        prior = jaxba.Factor(dense_prior, tuple(jaxba.Slot("poses", np.array([i])) for i in range(10)), data)
        return jaxba.Problem(problem.variables, (plain, prior))
    if kind == "features":
        waves = np.sin(np.indices((16, 16)).T @ RNG.normal(0, 0.15, (2, CHANNELS)) + RNG.uniform(0, 7, CHANNELS))
        data = {"pixel": scene.pixels, "seen": np.tile(waves[7:9, 7:9].mean((0, 1)), (len(scene.pixels), 1))}
        return jaxba.Problem(
            problem.variables, (jaxba.Factor(feature_error, plain.slots, data, waves, groups=plain.groups),)
        )
    return problem


def pose_loss(data, problem):
    factors = dataclasses.replace(problem.factors[0], data=data), *problem.factors[1:]
    return (jaxba.solve(jaxba.Problem(problem.variables, factors)).solution.values["poses"] ** 2).sum()


def first_call(kind, what):
    """In seconds. For a gradient, only tracing and compiling count."""
    problem, began = problem_of(kind, 450), time.perf_counter()
    if what == "solve":
        jaxba.solve(problem)
    else:
        jax.jit(jax.grad(pose_loss)).lower(problem.factors[0].data, problem).compile()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of each first call")
    parser.add_argument("--first", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first:
        return print(first_call(*options.first))
    for kind, what in (("dense prior", "solve"), ("features", "gradient")) * bool(options.repeats):
        commands = [[sys.executable, "-m", "benchmarks.wide", "--first", each, what] for each in ("plain", kind)]
        runs = [[float(subprocess.check_output(x)) for x in commands] for _ in range(options.repeats)]
        plain, wide = map(statistics.median, zip(*runs))
        print(f"{kind}, first {what}: {wide:.1f} s, {wide / plain:.2f} times plain BA's", flush=True)
    for points in (450, 9000):
        problems = {kind: problem_of(kind, points) for kind in ("plain", "features")}
        calls = {kind: functools.partial(jaxba.solve, x, max_iterations=3) for kind, x in problems.items()}
        in_turns(1, **calls)
        times, rows = in_turns(7, **calls), len(problems["plain"].factors[0].groups)
        ratio = times["features"] / times["plain"] / (CHANNELS / 2)
        print(f"features, {rows:,} rows: {1e3 * times['features']:.0f} ms, {ratio:.2f} times plain BA's per entry")


if __name__ == "__main__":
    main()
