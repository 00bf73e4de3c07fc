"""Exact sampling from a kernel too large to decompose, by rejection. Nothing here forms an n x n matrix."""
