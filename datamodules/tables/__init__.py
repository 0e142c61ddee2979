"""A user's own table as a data set."""
