"""From image files to cached pixels of one size."""
