"""Our models into our own folder, stock timm and ONNX."""
