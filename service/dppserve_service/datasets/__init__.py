"""Datasets and names: in memory for inline data, in the data folder for stored data."""
