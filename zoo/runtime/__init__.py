"""What every part needs of its process: files, hashes, memory, ranks, signals and random state."""
