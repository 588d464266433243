"""Algorithm 1 of Mo et al. in pure JAX. Nothing here reads a config or a file."""
