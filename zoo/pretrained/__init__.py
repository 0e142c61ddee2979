"""Trained models: their files, their sources, and their predictions from raw input."""
