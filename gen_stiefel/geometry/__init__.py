"""Pure tensor functions. The manifolds and the optimizers are thin layers over these."""
