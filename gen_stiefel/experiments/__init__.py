"""Data sets, networks, the training loop and the reports behind the `gen-stiefel` command."""
