"""A function that has moved from one library to another."""


def test_a_stub_library_points_to_the_one_that_it_links_to(cli):
    result = cli("sites", "-x", "pthread", "pthread_create", status=1)
    assert "libpthread" in result.stderr and "libc.so.6" in result.stderr.partition("try:")[2]
