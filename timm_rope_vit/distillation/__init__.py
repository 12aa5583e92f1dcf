"""Train a changed copy of a model to give its source's outputs again."""
