"""The table reader: from a file to rows of cells, to named columns, to numbers."""
