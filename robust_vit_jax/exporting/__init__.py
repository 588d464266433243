"""Writes a model as a folder that timm loads."""

FORMATS = ("pytorch", "onnx")
