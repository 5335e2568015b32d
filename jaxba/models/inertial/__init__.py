"""Readings of a gyroscope and an accelerometer, as measurements between frames."""
