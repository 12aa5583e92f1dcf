"""Use a trained model: predict, embed and look at attention."""
