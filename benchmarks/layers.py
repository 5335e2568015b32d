"""Times the stand-ins for DPVO's and DROID-SLAM's layers against the same steps in plain PyTorch."""

import argparse
import time
from functools import partial

import torch

import jaxba.torch
from benchmarks import dense_layers
from benchmarks.timing import in_turns

CASES = {
    "DPVO, 15 frames of 80 patches": ("dpvo_ba", dense_layers.dpvo_arguments),
    "DROID-SLAM, 24 edges of 48x64": ("droid_ba", dense_layers.droid_arguments),
    "DPVO, 8 frames of 80 patches": ("dpvo_ba", partial(dense_layers.dpvo_arguments, 8)),
    "DROID-SLAM, 96 edges of 40x72": ("droid_ba", partial(dense_layers.droid_arguments, 16, (40, 72), 96)),
}


def train(layer, arguments):
    learned = [x for x in arguments.values() if torch.is_tensor(x) and x.requires_grad]
    torch.autograd.grad(sum(x.square().sum() for x in layer(**arguments)), learned)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="*", default=range(len(CASES)), help="their places in the table")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    print("| Forward and backward | jaxba | PyTorch | Ratio | First call |")
    for name, (layer, make) in (list(CASES.items())[number] for number in options.cases):
        ours, theirs = (partial(train, getattr(module, layer), make()) for module in (jaxba.torch, dense_layers))
        began = time.perf_counter()
        ours()
        first = time.perf_counter() - began
        own, other = in_turns(options.repeats, ours=ours, theirs=theirs).values()
        print(
            f"| {name} | {1e3 * own:.1f} ms | {1e3 * other:.1f} ms | {other / own:.1f}x | {first:.0f} s |", flush=True
        )


if __name__ == "__main__":
    main()
