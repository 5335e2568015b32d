"""Scenes of cameras and points, and their priors."""
