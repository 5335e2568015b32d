"""Passes over the rows of factors: their cost, their derivatives, and the sums of those."""
