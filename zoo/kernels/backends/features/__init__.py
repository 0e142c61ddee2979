"""The features back end: runs a kernel program on vectors, at a cost linear in the samples."""
