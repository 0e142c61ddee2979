"""Ridge regression on a kernel's features, in one pass over the batches."""
