"""Bundler's and VisualSFM's formats, which store points and pixels alike."""
