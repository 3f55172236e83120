"""An object with the BTF that rustc writes. The kernel is the judge."""

import subprocess
import sys
from pathlib import Path

import pytest

import bpfload
from bpfload.formats.btf.writer import BtfWriter
from bpfload.kernel.linux import bpf
from support import require

HERE = Path(__file__).parent


@pytest.mark.root
@pytest.mark.filterwarnings("error")
def test_the_kernel_takes_rusts_types_once_mended(tmp_path, cli):
    require("rustc")
    path = tmp_path / "generic.o"
    subprocess.run([sys.executable, HERE / "rust_to_bpf.py", HERE / "generic.rs", path], check=True)
    spec = bpfload.read(path)
    assert spec.btf.first("MaybeUninit<u8>")
    with pytest.raises(OSError, match="Invalid argument"):
        bpf.load_btf(BtfWriter(spec.btf).to_bytes())
    with bpfload.load(spec) as session:
        mixed = session.variables["MIXED"]
        assert (mixed.a, mixed.b, mixed.c, mixed.pair["__1"]) == (1, 2, 3, 5)
        session.variables["MIXED"] = {"c": 10}
        assert session.programs["test"].test_run().value == 4
        assert session.maps["SLOTS"][0]["count"] == 40
        section = session.maps[".bss"][0]  # of which the optimiser kept half of one static
        assert [section[name][0] for name in section if "PARTLY_USED" in name] == [40]
        assert (session.variables["COLOR"], session.variables["LETTER"]) == (1, ord("x"))
        assert session.variables["ODD"].letters == [ord("a"), ord("b")]
        for name in ("SLOTS", ".data"):
            assert bpf.map_info(session.maps[name].fileno()).value_type_id
    assert "Option<fn(char, u32) -> u32>" in cli("inspect", path).stdout
