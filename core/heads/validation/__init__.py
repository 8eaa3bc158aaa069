"""Holding rows out, to choose a ridge and to score a head."""
