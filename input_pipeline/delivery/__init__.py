"""Gets batches to their consumer: workers, prefetching, iterator state, JAX and torch."""
