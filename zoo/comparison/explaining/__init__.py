"""Splits the gap between a network and its twin into measured steps."""
