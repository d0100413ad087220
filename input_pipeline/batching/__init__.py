"""The Grain batching operation, collation, and the policy for bad records."""
