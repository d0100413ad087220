"""Bytes to values. Nothing here knows of datasets, indexes or batches."""
