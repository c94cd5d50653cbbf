"""Tries the accuracy methods on held-out samples, and searches for mixed precision."""
