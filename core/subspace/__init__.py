"""Top-k subspaces: summaries of rows, and the rules that turn them into a basis."""
