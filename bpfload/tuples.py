"""`typing.NamedTuple`, made at a fifth of its cost.

typing compiles each field's annotation, and `collections.namedtuple` compiles a constructor for
each class. A command makes hundreds of these classes, so that was a sixth of its start-up. Here,
all classes with the same number of fields share one compiled constructor.
"""

from collections import namedtuple
from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import NamedTuple as NamedTuple
else:
    _new = tuple.__new__

    @cache
    def _model(size):
        """A class whose constructor and getters serve all those with as many fields."""
        return namedtuple("Model", [f"field{number}" for number in range(size)])

    def _make(cls, values):
        made = _new(cls, values)
        if len(made) != len(cls._fields):
            raise TypeError(f"expected {len(cls._fields)} values, got {len(made)}")
        return made

    def _replace(self, /, **changes):
        made = _new(type(self), map(changes.pop, self._fields, self))
        if changes:
            raise ValueError(f"unexpected field names: {list(changes)!r}")
        return made

    def _repr(self):
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({fields})"

    _METHODS = {
        "__slots__": (),
        "__repr__": _repr,
        "__replace__": _replace,
        "__getnewargs__": lambda self: tuple(self),
        "_make": classmethod(_make),
        "_replace": _replace,
        "_asdict": lambda self: dict(zip(self._fields, self, strict=True)),
    }

    class _TupleMaker(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            annotations = body.get("__annotations__", {})
            fields, model = tuple(annotations), _model(len(annotations))
            defaults = {field: body.pop(field) for field in fields if field in body}
            code = model.__new__.__code__.replace(co_varnames=("_cls", *fields))
            new = FunctionType(code, model.__new__.__globals__, "__new__", (*defaults.values(),))
            new.__qualname__, new.__annotations__ = f"{name}.__new__", annotations
            members = {
                **_METHODS,
                **dict(zip(fields, map(vars(model).get, model._fields), strict=True)),
                "__new__": new,
                "__match_args__": fields,
                "_fields": fields,
                "_field_defaults": defaults,
            }
            return type(name, (tuple,), members | body)

    class NamedTuple(metaclass=_TupleMaker):
        pass
