"""Keep a user's text from becoming a formula."""


def as_cell(text: str) -> str:
    """For a CSV file."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
