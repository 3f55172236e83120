"""Looking a name up gives the same, whether the text is searched or has been indexed."""

from bpfload.formats.kallsyms import Kallsyms

TEXT = b"""\
0000000000000030 t read.isra.0
0000000000000010 T read
0000000000000020 T read_all
0000000000000040 t spread
0000000000000005 t read\t[widget]
0000000000000050 t read.isra.0.cold
"""


def test_many_look_ups_agree_with_the_first():
    kallsyms = Kallsyms(TEXT)
    for _ in range(100):
        found = [
            [symbol.address for symbol in kallsyms.named(name, clones)]
            for name in ("read", "read.isra.0", "ead", "widget")
            for clones in (False, True)
        ]
        assert found == [[0x10, 5], [0x30, 0x10, 5, 0x50], [0x30], [0x30, 0x50], [], [], [], []]
