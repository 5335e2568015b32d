"""COLMAP models: a folder of cameras, images and points3D, and maybe rigs and frames, as .bin or .txt."""
