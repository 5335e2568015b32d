"""The gauge: the changes of frame and scale that leave a problem's cost as it is."""
