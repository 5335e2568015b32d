"""Turning variables, with the factors that read them, into a prior on their neighbours."""
