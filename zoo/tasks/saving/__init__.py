"""A task as plain values and back, for checkpoints and model files. No value names code to run."""
