"""Folders, buckets and locks, with no knowledge of what is stored in them."""
