"""Describes and measures a pipeline."""
