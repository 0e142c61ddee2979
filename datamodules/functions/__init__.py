"""Sampled function pairs: generated with exact targets, or read from a file."""
