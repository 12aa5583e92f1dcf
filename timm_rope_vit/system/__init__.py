"""What lies outside this package: files, shells, devices, downloads, PyTorch's modes and timm's private names."""
