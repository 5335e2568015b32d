"""Derivatives of a solve, and covariances."""
