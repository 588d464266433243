"""Opens models that are none of our networks: those of timm, transformers and ONNX."""
