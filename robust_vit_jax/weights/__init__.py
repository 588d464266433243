"""Pretrained weights. All pass through timm's names and layout, on the way in and out."""
