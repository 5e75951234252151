"""`local.stack=N`: many small clients as one batched computation."""
