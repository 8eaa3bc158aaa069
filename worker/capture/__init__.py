"""Getting rows out of a live model: hooks, the layers that they watch, and masks."""
