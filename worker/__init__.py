"""Model hooks, shards and the background client."""
