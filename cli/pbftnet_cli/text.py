"""Showing other people's text on a terminal."""


def one_line(text: str) -> str:
    """Messages quote files and peers, whose control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
