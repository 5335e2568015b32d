"""The frame and the scale that measurements leave free, and the coordinates that a problem is solved in."""
