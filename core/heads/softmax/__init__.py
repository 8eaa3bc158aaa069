"""Cross-entropy: rounds of whole gradients for a fit, and cached ones for a stream."""
