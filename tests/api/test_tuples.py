"""Many public classes are made by `bpfload.tuples`, so they must behave as typing's do."""

from __future__ import annotations

import inspect
import typing

from bpfload import tuples


def facts(base):
    class Span(base):
        """From a start to an end."""

        start: int
        end: int | None = None

        @property
        def is_open(self):
            return self.end is None

    span = Span(1)
    of_class = Span.__bases__, Span.__doc__, Span.__module__, Span._fields, Span._field_defaults
    of_values = repr(span), span.is_open, span._replace(end=3).is_open, hasattr(span, "__dict__")
    return of_class, of_values, typing.get_type_hints(Span), [*inspect.signature(Span).parameters]


def test_it_makes_the_class_that_typing_makes():
    assert facts(tuples.NamedTuple) == facts(typing.NamedTuple)
