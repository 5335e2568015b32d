"""What is built on top of `solve`, or prepares and judges its input."""
