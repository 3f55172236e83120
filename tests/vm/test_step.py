import pytest

from bpfload.asm import FP, R0, R1, R2, S8, U64, W0, Label, Listing
from bpfload.errors import RelocationError
from bpfload.testing import Fault, run_listing


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("r1 = 0; r0 = *(u8 *)(r1 + 4); exit", "the pointer is NULL"),
        ("r0 = *(u32 *)(r1 + 2); exit", "ctx has 4 bytes, at offsets 0 to 3"),
        ("*(u8 *)(r10 + 0) = 1; exit", "at offsets -512 to -1"),
        ("*(u8 *)(r10 - 513) = 1; exit", "cannot write 1 byte at fp-513"),
        ("*(u8 *)(r10 - 8) = 1; r0 = *(u16 *)(r10 - 8); exit", "nothing has been stored"),
        ("r1 = 0x7fff00001000 ll; r0 = *(u8 *)(r1 + 0); exit", "bpf_probe_read_kernel"),
        ("call f; r0 = *(u8 *)(r0 - 1); exit; f: r0 = r10; exit", "has returned"),
        ("call bpf_ktime_get_ns; r0 = r1; exit", "a call has clobbered it"),
        ("exit", "r0 holds no value"),
        ("r10 += 8; exit", "r10 is read-only"),
        ("r0 = 0", "runs past its end"),
        ("goto +1; r0 = 1 ll; exit", "no instruction starts there"),
        ("f: call f; exit", "nested more than 8 deep"),
        ("call bpf_map_lookup_elem; exit", "r1 is not a map"),
        ("call bpf_redirect; exit", "does not have bpf_redirect"),
        ("r0 = 0; .quad 0xff; exit", "not an instruction"),
        ("again: goto again", "stopped after 500 steps"),
    ],
)
def test_a_fault_is_explained(listing, message):
    with pytest.raises(Fault) as caught:
        run_listing(listing, b"abcd", limit=500)
    assert message in str(caught.value)


def test_a_built_listing_and_its_text_agree():
    a, skip = Listing(), Label("skip")
    a.load(S8, R2, R1[0], why="a signed byte")
    a.store(U64, FP[-8], R2)
    a.mov(W0, 0)
    a.jsge(R2, 0, skip)
    a.load(U64, R0, FP[-8])
    a.neg(R0)
    a.place(skip)
    a.exit()
    assert "# a signed byte" in str(a)
    assert run_listing(a, b"\xfb")[0] == run_listing(str(a), b"\xfb")[0] == 5


def test_a_label_has_one_place():
    a, twice = Listing(), Label("twice")
    a.goto(twice)
    for _ in range(2):
        a.place(twice)
        a.exit()
    with pytest.raises(RelocationError, match="placed twice"):
        a.to_bytes()


def test_json_has_each_step_and_then_the_result(cli):
    listing = ".globl f\nr1 = *(u8 *)(r1 + 1)\r\ncall f\nexit\nf: r0 = r1; r0 = -r0; exit"
    rows = cli("step", "--json", "--memory", "0102", "-", input=listing).rows()
    assert [row["pc"] for row in rows[:-1]] == [0, 1, 3, 4, 5, 2]
    assert (rows[0]["text"], rows[0]["registers"][:3]) == ("r1 = *(u8 *)(r1 + 1)", [None, 2, 2])
    assert rows[-1] == {"kind": "result", "r0": 2**64 - 2}


def test_an_object_shows_its_maps_and_variables(cli, compile_bpf):
    path = compile_bpf("helpers.bpf.c")
    result = cli("step", "--json", "-q", path, "--program", "maps", "--memory", "07" + "00" * 7)
    assert {"kind": "entry", "map": "small", "key": 1, "value": 7} in result.rows()
    assert [row["map"] for row in result.rows("event")].count("ring") == 1
    assert "callbacks" in cli("step", path, status=1).stderr


def test_interactive(cli, tmp_path):
    path = tmp_path / "x.s"
    path.write_text("*(u16 *)(r10 - 8) = 258; call f; r0 += 1; r0 += 1; exit; f: r0 = 5; exit")
    said = cli("step", "-i", path, input="\nstack\nx r10-8 2\nn\nb 4\nc\nr\nx\nq\n").stdout
    assert "fp-8     02 01 .. .. .. .. .. ..\nfp-8             02 01\n" in said
    assert "breakpoints: [4]" in said
    assert "r0   0x0000000000000007  7" in said
    assert "cannot read 'x'" in said
    assert "result" not in said


def test_the_limit_ends_a_loop(cli):
    result = cli("step", "--limit", "3", "-", input="r0 = 0; again: r0 += 1; goto again", status=1)
    assert len(result.stdout.splitlines()) == 3
    assert "stopped after 3 steps" in result.stderr
