"""One problem on several devices, and whether it fits on them."""
