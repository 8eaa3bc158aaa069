"""The public calls on a GPU, each beside its peers."""
