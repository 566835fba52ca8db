"""`constrain` on small instances of real architectures, and on a billion parameters."""
