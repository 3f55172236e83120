"""The types that the language makes for itself."""

from bpfload.lang.types import CHAR, array_of, integer, pointer_to


def test_equal_requests_give_one_type():
    assert integer(4) is integer(4, False) is integer(4, signed=False, name="u32")
    assert integer(4, True) is not integer(4, True, name="int")
    assert pointer_to(CHAR) is pointer_to(integer(1, True, name="char"))
    assert array_of(CHAR, 16) is array_of(CHAR, 16) is not array_of(CHAR, None)


def test_made_types_have_the_spelling_and_size_that_c_gives():
    int_ = integer(4, True, name="int")
    made = [
        pointer_to(pointer_to(CHAR)),
        array_of(array_of(int_, 3), 2),
        array_of(pointer_to(CHAR), 4),
        array_of(int_, None),
    ]
    wanted = [("char **", 8), ("int[2][3]", 24), ("char *[4]", 32), ("int[]", 0)]
    assert [(type_.name, type_.size) for type_ in made] == wanted
    assert made[0].target.target.is_char
