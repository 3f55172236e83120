"""What a terminal is given fits it, by the widths that its characters have there."""

import fcntl
import os
import pty
import re
import struct
import termios

import pytest

from bpfload.cli.output import Output
from bpfload.histogram import BucketCounts, by_step
from bpfload.table import table
from bpfload.units import seconds


def test_a_redrawn_line_never_wraps_and_shows_its_cut():
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 9, 10, 0, 0))
    with open(theirs, "w", encoding="utf-8") as screen:
        Output(screen).redraw(
            ["1234567890", "12345678901", "日本語日本語", "e\u0301" * 10, "\x1b[2J"]
        )
    drawn = b""
    while not drawn.endswith(b"\x1b[J"):
        drawn += os.read(ours, 4096)
    os.close(ours)
    lines = re.findall(r"\x1b\[K(.*)\r", drawn.decode())
    assert lines == ["1234567890", "1234567...", "日本語...", "e\u0301" * 10, r"\x1b[2J"]


def test_wide_characters_keep_their_columns():
    assert list(table([], [["日本", 1], ["abc", 22]])) == ["日本   1", "abc   22"]


def test_bars_shrink_alike():
    lines = list(BucketCounts(by_step(1), {0: 8, 1: 6}).lines("  ", columns=16))
    assert lines == ["  0  8  ########", "  1  6  ######"]


@pytest.mark.parametrize(
    ("word", "value"),
    [("0.5", 0.5), ("500ms", 0.5), (" 2s", 2), ("1.5m", 90), ("1h", 3600), (3, 3)],
)
def test_times(word, value):
    assert seconds(word) == value


@pytest.mark.parametrize("word", ["", "s", "5x", "1mss", "5 days"])
def test_no_times(word):
    with pytest.raises(ValueError, match="float"):
        seconds(word)
