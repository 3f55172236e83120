"""C++ whose classes lie in a library, judged by the values that the program sets."""

import re
import subprocess

import pytest

import support

SHAPES = """struct Shape { virtual ~Shape(); int sides = 0; };
struct Square : Shape { ~Square(); int width = 0; };
"""
USES_SHAPES = """struct Tile : Square { int colour = 3; };
[[gnu::noipa]] void draw(Shape *shape, Tile &tile) {}
[[gnu::noipa]] void draw(int count) {}
int main() { Tile tile; tile.sides = 4, tile.width = 9; draw(&tile, tile), draw(2); }
"""


@pytest.mark.root
def test_a_class_that_only_a_library_describes_and_the_parameters_of_overloads(cli, tmp_path):
    (tmp_path / "shapes.cc").write_text(SHAPES + "Shape::~Shape() {} Square::~Square() {}")
    (tmp_path / "app.cc").write_text(SHAPES + USES_SHAPES)
    library = "-shared", "-fPIC", "shapes.cc", "-o", "libshapes.so"
    for words in (library, ("app.cc", "-o", "app", "-L.", "-lshapes", "-Wl,-rpath,$ORIGIN")):
        subprocess.run([support.require("g++"), "-g", "-O2", *words], cwd=tmp_path, check=True)
    values = "app.cc:4 shape->sides ((Square*)shape)->width own=tile.sides"
    (hit,) = cli("probe", "--json", values, "--", tmp_path / "app").rows("hit")
    assert list(hit["args"].values()) == [4, 9, 4]
    result = cli("probe", "draw $params", "--", tmp_path / "app")
    first, second = (line.partition(" draw ")[2] for line in result.stdout.splitlines())
    assert re.fullmatch(r"\(app.cc:4\) shape=0x\w+ tile=.*sides=4.*width=9.*colour=3}", first)
    assert (second, result.stderr) == ("(app.cc:5) count=2", "")
