"""Keeps text from devices and brokers as text, wherever it is shown."""


def printable(text: str | bytes) -> str:
    """Spell out control characters and broken UTF-8, so that a terminal cannot act on them."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def spreadsheet_cell(text: str) -> str:
    """Quote what a spreadsheet would run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
