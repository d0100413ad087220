"""Local files, object stores and the cache."""
