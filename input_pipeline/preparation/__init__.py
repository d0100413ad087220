"""Writes datasets that are fast to train from."""
