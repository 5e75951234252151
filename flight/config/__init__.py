"""From the words of a command to checked settings, without torch. Not public."""
