"""Our quickly made named tuples behave as typing's do."""

import copy
import inspect
import pickle
import typing

import pytest

from bpfload import tuples


class Ours(tuples.NamedTuple):
    """A span."""

    start: int
    end: int = 9

    @property
    def size(self):
        return self.end - self.start


class Theirs(typing.NamedTuple):
    """A span."""

    start: int
    end: int = 9

    @property
    def size(self):
        return self.end - self.start


def behaviour(kind):
    span = kind(end=5, start=2)
    match span:
        case kind(first, last):
            matched = first, last
    copies = pickle.loads(pickle.dumps(span)), copy.deepcopy(span), kind._make([2, 5])
    return (
        (span, kind(1), span.size, matched, hash(span), span._replace(end=7).size, span._asdict()),
        [(type(each) is kind, each) for each in copies],
        (kind._fields, kind._field_defaults, kind.__doc__, str(inspect.signature(kind))),
        (repr(span).removeprefix(kind.__name__), hasattr(span, "__dict__")),
    )


def test_they_behave_alike():
    assert behaviour(Ours) == behaviour(Theirs)


@pytest.mark.parametrize("kind", [Ours, Theirs])
def test_they_refuse_alike(kind):
    for wrong in (kind, lambda: kind(1, 2, 3), lambda: kind(1, middle=2), lambda: kind._make([1])):
        with pytest.raises(TypeError):
            wrong()
    with pytest.raises((TypeError, ValueError)):
        kind(1)._replace(middle=2)
    with pytest.raises(AttributeError):
        kind(1).start = 2
