"""Functions on tensors: rotation, attention back ends, bias layouts and windows."""
