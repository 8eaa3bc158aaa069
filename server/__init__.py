"""Slots, the update loop, checkpoints, metrics and the gRPC handlers."""
