"""Gram matrices: their tiles, their structure, and their store on disk."""
