"""The solves as PyTorch autograd functions. Import this before JAX first uses the GPU."""

from jaxba.edges.bridges.torch_bridge import wrap
from jaxba.edges.bridges.torch_layers import dpvo_ba, droid_ba, droid_moba
from jaxba.edges.bridges.torch_solves import Solution, solve_depth_maps, solve_observations, solve_patches, solve_tracks

__all__ = [
    "Solution",
    "dpvo_ba",
    "droid_ba",
    "droid_moba",
    "solve_depth_maps",
    "solve_observations",
    "solve_patches",
    "solve_tracks",
    "wrap",
]
