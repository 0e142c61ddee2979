"""Data sets of shapes, of labelled scans and of pairs of scans."""
