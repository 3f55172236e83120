import os
import platform

import pytest

from support import CHECKOUT, require, unavailable
from tests.examples import pages


@pytest.mark.parametrize("name", ["tutorial", "assembly", "step", "unit-tests"])
def test_commands_give_the_output_shown(name, tmp_path):
    require("gcc", "clang")
    if platform.machine() != "x86_64":
        unavailable("the outputs shown are those of x86-64")
    ran = 0
    for command, expected in pages.commands(CHECKOUT / "docs" / f"{name}.md", tmp_path):
        if command.startswith("sudo ") and os.geteuid():
            continue
        output = pages.run(command, tmp_path)
        assert pages.matches(expected, output), f"$ {command}\n{output}"
        ran += 1
    assert ran
