"""Functions on tensors: layouts, attention and its kernels, rotation and resampling."""
