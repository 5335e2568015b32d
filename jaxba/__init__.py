"""Fast, differentiable bundle adjustment in JAX."""

from jaxba import imu
from jaxba.edges import plots
from jaxba.edges.bridges.pycolmap_bridge import bundle_adjustment
from jaxba.edges.formats.registry import load, save
from jaxba.edges.io.files import FileError
from jaxba.edges.report import write_report
from jaxba.geometry import metrics, se3, so3
from jaxba.geometry.cameras import CameraModel
from jaxba.geometry.lenses import Lens
from jaxba.geometry.losses import Cauchy, CustomLoss, GemanMcClure, Huber, SoftL1, Squared, Tukey
from jaxba.models import synthetic
from jaxba.models.alignment import align_to_priors
from jaxba.models.batch import pad, pad_to_standard, stack, unpad, unstack
from jaxba.models.depth.points import to_scene
from jaxba.models.depth.scene import DepthScene
from jaxba.models.depth.steps import dpvo_step, droid_step
from jaxba.models.fixed import Fixed
from jaxba.models.gauge.roles import Measures, Role
from jaxba.models.marginal.marginalize import marginalize
from jaxba.models.pose_graph.graph import PoseGraph
from jaxba.models.scene import priors
from jaxba.models.scene.features import FeatureScene
from jaxba.models.scene.scene import Scene
from jaxba.models.solve import plan, solve
from jaxba.models.workflows.covariance import covariance
from jaxba.models.workflows.diagnostics import diagnose
from jaxba.models.workflows.local import LocalAdjuster, covisible
from jaxba.models.workflows.outliers import solve_and_filter
from jaxba.models.workflows.regions import solve_by_regions
from jaxba.models.workflows.triangulation import triangulate
from jaxba.solver.manifolds import EUCLIDEAN, POSE, ROTATION, Manifold
from jaxba.solver.options import GaussNewton, Implicit, LevenbergMarquardt, Unrolled
from jaxba.solver.problem import Factor, Problem, Slot, Variable
from jaxba.solver.result import GradientStatus, Result, Status

__all__ = [
    "EUCLIDEAN",
    "POSE",
    "ROTATION",
    "CameraModel",
    "Cauchy",
    "CustomLoss",
    "DepthScene",
    "Factor",
    "FeatureScene",
    "FileError",
    "Fixed",
    "GaussNewton",
    "GemanMcClure",
    "GradientStatus",
    "Huber",
    "Implicit",
    "Lens",
    "LevenbergMarquardt",
    "LocalAdjuster",
    "Manifold",
    "Measures",
    "PoseGraph",
    "Problem",
    "Result",
    "Role",
    "Scene",
    "Slot",
    "SoftL1",
    "Squared",
    "Status",
    "Tukey",
    "Unrolled",
    "Variable",
    "align_to_priors",
    "bundle_adjustment",
    "covariance",
    "covisible",
    "diagnose",
    "dpvo_step",
    "droid_step",
    "imu",
    "load",
    "marginalize",
    "metrics",
    "pad",
    "pad_to_standard",
    "plan",
    "plots",
    "priors",
    "save",
    "se3",
    "so3",
    "solve",
    "solve_and_filter",
    "solve_by_regions",
    "stack",
    "synthetic",
    "to_scene",
    "triangulate",
    "unpad",
    "unstack",
    "write_report",
]
