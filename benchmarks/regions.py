"""Compares `solve_by_regions` with `solve`: cost, time, and peak memory beyond the loaded scene. It needs Linux."""

import argparse
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import jaxba
from benchmarks.commands import GENERATED


def _resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def work(path, regions):
    scene = pickle.loads(Path(path).read_bytes())
    jax.devices()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    loaded, began = _resident_bytes("VmRSS"), time.perf_counter()
    result = jaxba.solve_by_regions(scene, regions) if regions else jaxba.solve(scene)
    seconds, peak = time.perf_counter() - began, _resident_bytes("VmHWM")
    print(json.dumps({"cost": float(result.cost), "seconds": seconds, "MB": (peak - loaded) / 1e6}))


def in_new_process(path, regions, cache):
    command = [sys.executable, "-c", f"from benchmarks.regions import work; work({str(path)!r}, {regions})"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"JAXBA_CACHE": str(cache)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generated", nargs="*", choices=GENERATED, default=["5M"])
    parser.add_argument("--regions", type=int, default=8)
    options = parser.parse_args()
    for name in options.generated:
        with tempfile.TemporaryDirectory() as folder:
            (images, points, length), path = GENERATED[name], Path(folder, "scene")
            path.write_bytes(pickle.dumps(jaxba.synthetic.collection(images, points, track_length=length)[0]))
            for cache in ("empty", "filled"):
                whole, parts = (in_new_process(path, n, Path(folder, "cache")) for n in (0, options.regions))
                figures = (f"{key} {parts[key]:.7g} / {x:.7g} = {parts[key] / x:.6g}" for key, x in whole.items())
                print(f"{name}, {cache} cache, regions / whole: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
