"""`make test-deployment` runs these, and puts the tools that they need on the path."""
