"""Times jaxba against Ceres on many kinds of scene, of which half are set aside from tuning."""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks import bal, ceres, suite_scenes


def _line(row):
    under_jit = f"{row['jit_ratio']:.1f}x" if "jit_ratio" in row else "-"
    cells = (
        f"{row['problem']} | {row['observations']:,} | {row['linear_solver']}, {row['precision']}",
        f"{1e3 * row['seconds']:.0f} ms | {1e3 * row['ceres_seconds']:.0f} ms, {row['ceres_solver']}",
        f"{row['ratio']:.1f}x | {under_jit} | {row['cost'] / row['ceres_cost']:.5f}",
    )
    return f"| {' | '.join(cells)} |"


def _summary(rows, key):
    """A scene on which one solver never comes within 0.1% of the other's cost has no ratio."""
    ratios = [row[key] for row in rows if 0 < row[key] < float("inf")]
    return f"geometric mean {statistics.geometric_mean(ratios):.1f}x and least {min(ratios):.1f}x, of {len(ratios)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds bal/, colmap/, bundler/ and nvm/")
    parser.add_argument("--half", choices=suite_scenes.HALVES, default="held-out")
    parser.add_argument("--losses", nargs="*", choices=["squared", "huber"], default=["squared", "huber"])
    parser.add_argument("--only", default="", help="take the scenes whose names contain this")
    parser.add_argument("--jit", action="store_true", help="also time each under jit, which compiles for each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options, rows = parser.parse_args(), []
    options.output.mkdir(parents=True, exist_ok=True)
    if not (program := ceres.build(options.output)):
        parser.error("Ceres needs g++, and micromamba, conda or Debian's libceres-dev")
    print("| Scene | Observations | Solver | jaxba | Ceres | Ratio | Under jit | Cost / Ceres' |")
    for name, scene in suite_scenes.scenes(options.data, options.half, options.only):
        for loss in options.losses:
            arguments = f"{name}, {loss}", scene, program, options.output, options.repeats
            rows.append(bal.measure(*arguments, huber=loss == "huber", jit=options.jit))
            print(_line(rows[-1]), flush=True)
    if not rows:
        parser.error("there is nothing to time")
    print("A plain call:", _summary(rows, "ratio"))
    if options.jit:
        print("Under jit:", _summary(rows, "jit_ratio"))
    (options.output / f"suite-{options.half}.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
