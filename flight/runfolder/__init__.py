"""The run folder and its checkpoints. Their formats are public; this code is not."""
