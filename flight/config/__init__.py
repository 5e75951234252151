"""From `key=value` words to settings, and from settings to a Federation. Only the second step imports torch."""
