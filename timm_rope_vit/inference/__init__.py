"""Use a trained model: predict, embed, sweep over sizes and look at attention."""
