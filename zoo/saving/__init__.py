"""Model files and checkpoints, their sources, the shipped models, and the transfer of weights.

No saved value names code to run.
"""
