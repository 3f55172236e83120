"""Goes with its last caller."""

from bpfload.lang.definitions import parse_definition
from bpfload.lang.model import Probe


def read_definition(text: str, binary: str | None, module: str | None) -> Probe:
    return parse_definition(text, binary=binary, module=module)
