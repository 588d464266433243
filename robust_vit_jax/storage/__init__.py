"""Folders, buckets and locks, with no knowledge of what is stored in them."""

JOURNAL = "evaluation.sqlite"  # Every evaluation leaves this file in its folder.
