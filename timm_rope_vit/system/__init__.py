"""What lies outside this package: files, shells, devices, downloads, and timm's private names."""
