"""From a user's file to function pairs: formats, keys, axes and coordinates."""
