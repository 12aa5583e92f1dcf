"""The families that transformers saves, read from their files without importing it."""
