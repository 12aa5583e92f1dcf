"""Fit a head on a frozen backbone, for classes or for masks."""
