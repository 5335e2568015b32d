"""Times whole `jaxba solve` processes against whole Ceres processes, and reads their peak memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jaxba
from benchmarks import ceres

GENERATED = {"0.5M": (1500, 112_000, 4.5), "5M": (1500, 1_120_000, 4.5), "29M": (13_682, 4_456_117, 6.5)}


def process(command, **environment):
    """The seconds, the peak bytes and the JSON output of a command."""
    # A child's peak starts at the size of its parent, so a small process stands in between.
    watcher = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    watcher += "; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-Ic", watcher, *command], env=os.environ | environment, stdout=subprocess.PIPE, check=True
    )
    report, peak = map(json.loads, done.stdout.splitlines())
    return {"seconds": time.perf_counter() - began, "bytes": peak * (1 if sys.platform == "darwin" else 1024), **report}


def measure(name, scene, folder, program, options):
    path, count = folder / "in.txt", len(scene.pixels)
    jaxba.save(scene, path)
    solvers = ["iterative"] if len(scene.extrinsics) > 1000 else ceres.SOLVERS
    del scene
    command = [sys.executable, "-m", "jaxba", "solve", path, "-o", folder / "out.txt", "--json"]
    runs = {"jaxba": [], **{solver: [] for solver in solvers if program}}
    with tempfile.TemporaryDirectory() as cache:
        cold = process(command, JAXBA_CACHE=cache)
        for _ in range(options.repeats):
            runs["jaxba"].append(process(command, JAXBA_CACHE=cache))
            for solver in runs.keys() - {"jaxba"}:
                arguments = path, solver, str(ceres.CORES), "100", folder / "parameters.bin", "cold"
                runs[solver].append(process([program, *arguments], OPENBLAS_NUM_THREADS="1"))
        row = {"problem": name, "observations": count, "status": cold["status"]}
        row |= {"first seconds": cold["seconds"], "first bytes an observation": cold["bytes"] / count}
    times = {name: statistics.median(run["seconds"] for run in each) for name, each in runs.items() if each}
    if times:
        row |= {"seconds": times.pop("jaxba"), "bytes an observation": runs["jaxba"][0]["bytes"] / count}
    if times:
        best = min(times, key=times.get)
        row |= {"Ceres' seconds": times[best], "Ceres' bytes an observation": runs[best][0]["bytes"] / count}
        row |= {
            "time / Ceres'": row["seconds"] / times[best],
            "cost / Ceres'": cold["cost"] / runs[best][0]["final_cost"],
        }
    print(", ".join(f"{key} {x:.6g}" if isinstance(x, float) else f"{key} {x}" for key, x in row.items()), flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="BAL files")
    parser.add_argument("--generated", nargs="*", choices=GENERATED, default=[])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-ceres", action="store_true")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    program = None if options.no_ceres else ceres.build(options.output)
    with tempfile.TemporaryDirectory(dir=options.output) as folder:
        rows = [measure(path.name, jaxba.load(path), Path(folder), program, options) for path in options.files]
        for name in options.generated:
            images, points, length = GENERATED[name]
            rows.append(
                measure(
                    name,
                    jaxba.synthetic.collection(images, points, track_length=length)[0],
                    Path(folder),
                    program,
                    options,
                )
            )
    (options.output / "commands.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
