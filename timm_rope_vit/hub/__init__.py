"""A model's folder and card: writing, reading and pushing them."""
