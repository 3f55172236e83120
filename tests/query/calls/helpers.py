from pathlib import Path

HERE = Path(__file__).parent


def line_of(name, text):
    """FILE:LINE of the first line of a source that holds the text."""
    source = (HERE / name).read_text()
    return f"{name}:{source[: source.index(text)].count(chr(10)) + 1}"
