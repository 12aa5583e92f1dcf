"""Find and read images, their labels and their splits."""
