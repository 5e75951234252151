"""From settings to a run: its data, its model and its Federation. The commands only call this."""
