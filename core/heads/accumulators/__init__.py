"""A worker's side of a head: one accumulator for each kind of `Memory`."""
