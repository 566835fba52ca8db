"""Constraining the layers of a model, and what a training loop needs from them."""
