"""Compiles for a GPU on a machine that has none, and counts the work of the compiled program."""
