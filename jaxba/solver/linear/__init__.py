"""Solves the damped system: the Schur complement, then PCG or a Cholesky factor."""
