"""What builds the manual. None of it is installed with flight."""
