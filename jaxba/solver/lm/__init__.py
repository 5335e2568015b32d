"""The Levenberg-Marquardt loop."""
