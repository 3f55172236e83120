"""Compile test programs, once for each content.

A compiler crawls under emulation, so a guest sends each job to the host, which runs this module as
a server. The product lands in the store, which the guest can read.
"""

import functools
import hashlib
import importlib
import json
import os
import platform
import re
import subprocess
import sys
import threading
from pathlib import Path

from guests.debian import Archive
from guests.kernels import KERNELS
from guests.store import STORE, GuestError, conda_package, find_tool, once, output
from support.machine import unavailable

# For each machine: libbpf's name for it, and the guest kernel that gives it a vmlinux.h.
_MACHINES = {"x86_64": ("x86", "6.12"), "aarch64": ("arm64", "arm64")}
_GO_MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)
_HOST_PORT = os.environ.get("BPFLOAD_GUEST_HELPER")
_host_port_lock = threading.Lock()


class CompileError(Exception):
    pass


def compile_bpf(source, *flags, compiler="clang", name=None, machine=None, base=None):
    """The BPF object made from `source`, a path or C text."""
    return _submit("bpf", [source], flags, compiler, name, machine, base, ".c")


def compile_native(source, *flags, compiler="gcc", name=None, machine=None, base=None, suffix=None):
    """The program made from `source`: a path, text, or a list of those."""
    sources = source if isinstance(source, list | tuple) else [source]
    suffix = suffix or (".cc" if "++" in compiler else ".c")
    return _submit("native", sources, flags, compiler, name, machine, base, suffix)


def compile_go(source, *flags, compiler="debian", machine=None):
    """The program made from one file of Go, by Debian's or conda's. `flags` go to `go build`."""
    return _submit("go", [source], flags, compiler, None, machine, None, ".go")


def compile_rust(source, *flags, compiler="rustc", machine=None):
    """The program made from one file of Rust, by the rustc on PATH or by "debian"'s older one."""
    return _submit("rust", [source], flags, compiler, None, machine, None, ".rs")


def vmlinux_include(machine="x86_64"):
    """A folder that holds vmlinux.h."""
    kernel = KERNELS[_MACHINES[machine][1]]

    def dump(folder):
        text = output("bpftool", "btf", "dump", "file", kernel.vmlinux, "format", "c")
        (folder / "vmlinux.h").write_text(text)

    return once(f"kernels/{kernel.name}/include", dump)


def _submit(kind, sources, flags, compiler, name, machine, base, suffix):
    files = [_read(source, base, f"source{n or ''}{suffix}") for n, source in enumerate(sources)]
    job = {
        "kind": kind,
        "files": files,
        "flags": [str(flag) for flag in flags],
        "compiler": compiler,
        "name": name or Path(files[0][0]).stem + (".o" if kind == "bpf" else ""),
        "machine": machine or platform.machine(),
        "base": str(base or Path.cwd()),
    }
    answer = _ask_host(job) if _HOST_PORT else _build(**job)
    if "missing" in answer:
        unavailable(f"needs {answer['missing']}")
    if "error" in answer:
        raise CompileError(answer["error"])
    return Path(answer["path"])


def _read(source, base, default_name):
    if isinstance(source, str) and re.search(r"[\n;{]", source):
        return default_name, source
    path = Path(base or ".", source).absolute()
    return str(path), _text(path)


def _text(path):
    return Path(path).read_bytes().decode(errors="surrogateescape")


def perf_definitions(vmlinux, definition):
    """The kprobe events that `perf probe` compiles a definition to, one to a line."""
    job = {"kind": "perf", "vmlinux": str(vmlinux), "definition": definition}
    answer = _ask_host(job) if _HOST_PORT else _perf(**job)
    if "missing" in answer:
        unavailable("perf is not installed")
    if "error" in answer:
        raise CompileError(answer["error"])
    return answer["text"]


def _perf(kind, vmlinux, definition):
    if (perf := find_tool("perf")) is None:
        return {"missing": "perf"}
    # perf mounts tracefs if it can.
    private = ["unshare", "-m"] if os.geteuid() == 0 else []
    command = [*private, perf, "probe", "-f", "--max-probes=9999", "-k", vmlinux, "-D", definition]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return {"error": done.stderr} if done.returncode else {"text": done.stdout}


def on_host(function):
    """Make a guest leave a function to the host. It takes text, and returns a path in the store."""

    @functools.cache
    @functools.wraps(function)
    def call(*arguments):
        if not _HOST_PORT:
            return function(*arguments)
        place = {"module": function.__module__, "name": function.__name__}
        answer = _ask_host({"kind": "call", **place, "arguments": arguments})
        if "error" in answer:
            raise CompileError(answer["error"])
        return Path(answer["path"])

    return call


def _call(kind, module, name, arguments):
    try:
        return {"path": str(getattr(importlib.import_module(module), name)(*arguments))}
    except BaseException as error:  # pytest's skip is no Exception, and the guest needs an answer
        return {"error": str(error)}


def _ask_host(job):
    with _host_port_lock, open(_HOST_PORT, "r+b", buffering=0) as port:
        request = (json.dumps(job) + "\n").encode()
        while request:
            request = request[port.write(request) :]
        return json.loads(port.readline())


def _build(kind, files, flags, compiler, name, machine, base):
    try:
        driver, *defaults = _COMMANDS[kind](compiler, machine)
        executable = find_tool(driver)
        if executable is None:
            return {"missing": driver}
        options = [*defaults, *([] if kind == "rust" else [f"-I{base}"]), *flags]
        identity = [executable, os.stat(executable).st_mtime, name, files, options, machine]
        identity.append(_dependencies(files, options))
        key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:20]

        def compile_into(folder):
            paths = [_place(folder, path, text) for path, text in files]
            if kind == "go":
                arch = f"GOARCH={_GO_MACHINES[machine]}"
                build = [executable, "build", *flags, "-o", folder / name, *paths]
                output("env", arch, f"GOCACHE={STORE}/go", *build, cwd=folder)
            else:  # libraries must follow the code that needs them
                output(executable, *paths, *options, "-o", folder / name, cwd=folder)

        return {"path": str(once(f"built/{key}", compile_into) / name)}
    except GuestError as error:
        return {"error": str(error)}


def _place(folder, path, text):
    """Compile a file where it lies, so that debug info names it; write out any other text."""
    if os.path.isabs(path) and os.path.isfile(path) and _text(path) == text:
        return path
    copy = folder / Path(path).name
    copy.write_bytes(text.encode(errors="surrogateescape"))
    return copy


def _dependencies(files, options):
    """The content of what else goes in: included files, and files that options name."""
    named = [Path(re.split("[=,]", option)[-1]) for option in options]
    seen = {path: _text(path) for path in named if path.is_absolute() and path.is_file()}
    folders = [Path(option[2:]) for option in options if option.startswith("-I")]
    folders = [f for f in folders if not (f.is_relative_to(STORE) or f.is_relative_to("/usr"))]
    pending = [(Path(path), text) for path, text in files]
    while pending:
        includer, text = pending.pop()
        for header in _INCLUDE.findall(text):
            for folder in (includer.parent, *folders):
                path = (folder / header).resolve()
                if path not in seen and path.is_file():
                    seen[path] = _text(path)
                    pending.append((path, seen[path]))
    return list(seen.values())


def _bpf_command(compiler, machine):
    dialect = ["-gbtf", "-mco-re"] if "gcc" in compiler else ["-target", "bpf", "-g"]
    return [
        compiler,
        *dialect,
        "-O2",
        "-c",
        f"-D__TARGET_ARCH_{_MACHINES[machine][0]}",
        f"-I{vmlinux_include(machine)}",
        # Where Debian keeps <asm/…>: for the machine itself, and for cross-compiling.
        f"-idirafter/usr/include/{machine}-linux-gnu",
        f"-idirafter/usr/{machine}-linux-gnu/include",
        "-idirafter/usr/include",
    ]


def _native_command(compiler, machine):
    if machine == platform.machine():
        return [compiler, "-O2", "-g"]
    if compiler.startswith("clang"):
        return [compiler, f"--target={machine}-linux-gnu", "-O2", "-g"]
    return [f"{machine}-linux-gnu-{compiler}", "-O2", "-g"]


def _go_command(compiler, machine):
    if compiler == "debian":
        return ["go"]
    if not find_tool("micromamba"):
        return ["micromamba"]  # which is then reported as missing
    version = compiler.removeprefix("conda")  # such as "=1.16"
    return [str(conda_package("go-nocgo", version or ">=1.26", label=version[1:]) / "bin/go")]


def _rust_command(compiler, machine):
    options = ["--edition=2021", "-g"]
    if compiler != "debian":
        return [compiler, *options]

    def install(folder):
        host = platform.machine()
        Archive(_GO_MACHINES[host]).unpack(folder, "rustc", "libstd-rust-1.63", "libstd-rust-dev")
        if machine != host:
            Archive(_GO_MACHINES[machine]).unpack(folder, "libstd-rust-dev")
        libraries = f"LD_LIBRARY_PATH={folder}/usr/lib/{host}-linux-gnu"
        (folder / "rustc").write_text(f'#!/bin/sh\n{libraries} exec {folder}/usr/bin/rustc "$@"\n')
        (folder / "rustc").chmod(0o755)

    target = [f"--target={machine}-unknown-linux-gnu", f"-Clinker={machine}-linux-gnu-gcc"]
    return [str(once(f"compilers/rustc-{machine}", install) / "rustc"), *options, *target]


_COMMANDS = {
    "bpf": _bpf_command,
    "native": _native_command,
    "go": _go_command,
    "rust": _rust_command,
}


def serve():
    """Answer a guest's jobs, one JSON line for each."""
    for line in sys.stdin:
        job = json.loads(line)
        answer = {"perf": _perf, "call": _call}.get(job["kind"], _build)(**job)
        print(json.dumps(answer), flush=True)
