"""What training and predicting share: batches, file readers, preparation, splits and sampling.

Importing it loads nothing, so that the kernels can take `batches` without Lightning.
"""
