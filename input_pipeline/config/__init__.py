"""Every recipe's settings, and loading them. Imports neither Grain nor JAX.

ml_collections reads the annotations of these classes, so this package must not use
`from __future__ import annotations`, `Literal` or `pathlib.Path` in them.
"""
