"""Coordinators: where a worker's contributions go, and where its models come from."""
