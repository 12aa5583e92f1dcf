"""Use a trained model: read images, classify them, sweep over sizes and look at attention."""
