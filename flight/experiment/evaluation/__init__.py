"""What is done with a stored run: scoring and exporting its encoder."""
