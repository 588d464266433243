"""Pretrained weights: reading them, and fitting them to a network."""
