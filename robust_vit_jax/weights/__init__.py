"""Imports pretrained weights. Imports and exports both pass through timm's names and layout."""
