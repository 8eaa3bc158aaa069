"""A worker's streams, and their way to a server."""
