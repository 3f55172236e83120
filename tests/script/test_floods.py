"""Many messages at once are printed as each would be by itself."""

import io

import pytest

import bpfload
from bpfload.cli.output import Output
from bpfload.cli.script_results import ScriptResults
from support import compile_native
from tests.script.workload import script

pytestmark = pytest.mark.root

CALLS = 300
SENDER = r"""
#include <string.h>
enum colour { RED, GREEN };
__attribute__((noipa)) void send(int n, const char *text, enum colour colour, double *share) {}
int main(void)
{
	char plain[] = "plain", odd[] = "\033[2J\xff\"\\ \xc3\xa9", long_one[600] = "";
	memset(long_one, 'x', 599);
	for (int n = 0; n < 300; n++) {
		double share = n / 7.0;
		char *text = n % 50 == 49 ? 0 : n == 200 ? odd : n == 250 ? long_one : plain;
		send(n - 100, text, n % 3, &share);
	}
}
"""


@pytest.mark.parametrize("as_json", [False, True])
def test_events(tmp_path, as_json):
    sender = compile_native(SENDER)
    body = f"""
        @on("send", binary="{sender}")
        def sent(n, text, colour, share):
            if n % 70 == 0:
                emit(other=n)
            emit(n=n, colour=colour, at=share, share=share[0], half=n / 2, odd=n % 2 == 1,
                 pair=(n, 1), big=n << 50, fixed="yes", text=text)
    """
    with bpfload.load(script(tmp_path, body)) as session:
        session.spawn([sender])
        events = list(session.events())

        def printed(batches):
            results = ScriptResults(output := Output(io.StringIO(), as_json), session)
            for batch in batches:
                results.events("events", batch)
            return output.stream.getvalue().splitlines()

        assert len(events) == CALLS + 4
        assert printed([events]) == printed([event] for event in events)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_lines(cli, tmp_path, flags):
    sender = compile_native(SENDER)
    body = f"""
        @on("send", binary="{sender}")
        def sent(n, text, colour):
            print(f"{{n:>5}} {{colour}} {{n / 4:.1f}}", text)
            if n % 7 == 0:
                print(f"é{{chr(2 * n + 190)!a}}")
    """
    result = cli("run", script(tmp_path, body), *flags, "--", sender)
    expected = []
    for n in range(-100, CALLS - 100):
        text = {100: '\\x1b[2J\\xff"\\ é', 150: "x" * 255 + "..."}.get(n, "plain")
        colour = ["RED", "GREEN", 2][(n + 100) % 3]
        expected.append(f"{n:>5} {colour} {n / 4:.1f} {None if n % 50 == 49 else text}")
        expected += [f"é{chr(2 * n + 190)!a}"] if n % 7 == 0 and n > -95 else []
    lines = [row["text"] for row in result.rows("print")] if flags else result.stdout.splitlines()
    assert lines == expected
    assert result.stderr.count("could not be formatted") == 1
