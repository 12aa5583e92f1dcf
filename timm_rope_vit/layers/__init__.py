"""Small modules: the position encodings and the attention that uses them."""
