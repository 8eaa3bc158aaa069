"""Which positions of an activation are rows. docs/method.md says how that is known."""
