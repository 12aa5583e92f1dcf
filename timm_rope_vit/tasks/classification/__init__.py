"""One answer for each image."""
