"""The words of DEBUGINFOD_URLS, against a server on loopback."""

import functools
import http.server
import os
import shutil
import threading

import pytest

from bpfload.errors import BpfWarning
from bpfload.formats.dwarf.debuginfod import fetch
from bpfload.formats.elf.file import ElfFile


@pytest.fixture
def download(tmp_path, monkeypatch, compile_native):
    """Fetches from some URLs, and returns whether it got a file, and the requests."""
    program, requests = compile_native("int main(void) { return 0; }"), []
    build_id = ElfFile.open(program).build_id
    served = tmp_path / f"www/buildid/{build_id.hex()}/debuginfo"
    os.makedirs(served.parent)
    shutil.copy(program, served)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path.split("/")[1])

    handler = functools.partial(Handler, directory=tmp_path / "www")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

        def run(urls):
            requests.clear()
            urls = urls.format(host=f"127.0.0.1:{server.server_port}", folder=tmp_path / "www")
            monkeypatch.setenv("DEBUGINFOD_URLS", urls)
            return fetch(build_id) is not None, requests

        yield run
        server.shutdown()


@pytest.mark.parametrize("urls", ["{host}", "HTTP://{host}/", "ima:enforcing ima:ignore {host}"])
def test_urls_that_are_used(download, urls):
    assert download(urls) == (True, ["buildid"])


def test_a_folder_is_used(download):
    assert download("{folder}") == (True, [])


def test_a_server_that_must_sign_is_refused_and_so_is_the_cache(download):
    for _ in ("with an empty cache", "with the file in the cache"):
        with pytest.warns(BpfWarning, match="refused, as ima:enforcing"):
            assert download("ima:enforcing http://{host} ima:ignore") == (False, [])
        assert download("{host}")[0]


def test_enforcing_ends_at_ignore(download):
    with pytest.warns(BpfWarning, match="signed: it is refused"):
        assert download("ima:enforcing {host}/signed ima:ignore {host}") == (True, ["buildid"])


def test_an_unknown_scheme_is_named(download):
    with pytest.warns(BpfWarning, match="gopher.*scheme"):
        assert download("gopher://{host}") == (False, [])
