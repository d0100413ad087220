"""The plan: from lengths to the shape and records of any step, with no I/O.

Everything here is integer arithmetic and our own hash, so every host and every NumPy version
computes the same plan. Saved states depend on it: a change in order needs a new state version.
"""
