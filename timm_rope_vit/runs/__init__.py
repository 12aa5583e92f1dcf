"""A run of timm's train.py: starting it, reading it, re-checking its score and exporting it."""
