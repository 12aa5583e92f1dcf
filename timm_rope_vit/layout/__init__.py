"""Where the tokens are, and who sees whom: grid arithmetic, masks, windows and tiles."""
