"""Visual-inertial bundle adjustment. Units are metres, seconds and radians, and biases list the gyroscope's first."""

from jaxba.models.inertial.factor import Inertial
from jaxba.models.inertial.initialization import initialize
from jaxba.models.inertial.preintegration import Preintegrated, preintegrate
from jaxba.models.inertial.streams import Readings, split
from jaxba.models.inertial.window import Estimate, SlidingWindow

__all__ = ["Estimate", "Inertial", "Preintegrated", "Readings", "SlidingWindow", "initialize", "preintegrate", "split"]
