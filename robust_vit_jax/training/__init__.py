"""Algorithm 1 of Mo et al. (2022), and the run around it."""
