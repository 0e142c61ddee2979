"""Every use of a private name of Lightning, torch or PyG. Nothing here imports the rest of zoo.

`tests/internals` has a test for each name, so that a release which changes one fails by that name.
"""
