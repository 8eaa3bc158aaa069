"""The command line, the local cluster and torchrun."""
