"""Linear heads: memories of features and targets, and the regression on them."""
