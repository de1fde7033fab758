"""Attention over the filled slots of a cache, and writing to it."""
