"""Pose graphs in the text formats of g2o and TORO, where each line starts with a tag."""
