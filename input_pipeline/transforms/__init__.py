"""Grain transforms."""
