"""`local.loop=graph`: clients side by side in slots, whose steps are replayed."""
