"""Point clouds: their files, crops, features and batches.

PyG takes seconds to import, so every module here imports it only where it builds a sample.
"""
