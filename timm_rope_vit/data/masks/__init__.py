"""From a user's masks and polygons to maps of classes, and back."""
