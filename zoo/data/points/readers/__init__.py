"""Readers of point files, one format a module. Each has a line in `files.READERS`."""
