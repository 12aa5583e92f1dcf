"""Segmentation masks: reading and writing them, and finding the photo of each."""
