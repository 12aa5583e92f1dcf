"""Run transformers' SAM with our attention, at any size and without its padding."""
