"""What every part needs of its process: files, memory, ranks, signals and random state."""
