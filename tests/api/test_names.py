"""One name has one meaning, so that a search for a class finds that class."""

import ast
from collections import defaultdict

from support import CHECKOUT

PACKAGE = CHECKOUT / "bpfload"


def test_no_public_class_name_is_defined_twice():
    homes = defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path.relative_to(PACKAGE)))
    repeated = {name: paths for name, paths in homes.items() if len(paths) > 1}
    # The manual names both, so neither can change.
    assert repeated == {"Lost": ["perfdata/records.py", "trace/events.py"]}
