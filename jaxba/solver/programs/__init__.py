"""Outside the caller's own `jit`: a few sizes of program serve all problems, and each is compiled once on a machine."""
