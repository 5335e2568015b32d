"""Sparse Cholesky of the reduced system: ordered on the host, then formed and factored on the device."""
