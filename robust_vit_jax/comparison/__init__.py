"""Compares several work directories, in a table of their results and a figure of their curves."""
