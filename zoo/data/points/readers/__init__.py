"""Readers of point files, one format a module. `files.read_points` picks among them."""
