"""Uploaded files, read block by block into the columns of a dataset."""
