"""`make fuzz`: each target under atheris, with the extension built with ASan and UBSan."""

import argparse
import importlib.util
import os
import random
import subprocess
import sys
import sysconfig
import traceback
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
sys.path += [str(CHECKOUT / "tests"), str(CHECKOUT / "kernel-fixtures")]

_SANITIZE = "-O1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
_SLOWDOWN = 10  # by coverage and the sanitizers


def main():
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="by default all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="only run this input")
    parser.add_argument("--folder", type=Path, default=CHECKOUT / "build/fuzz")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.pop("DEBUGINFOD_URLS", None)
    if args.worker:
        return _work(*args.targets, args)
    from tests.fuzz.targets import TARGETS

    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"no target {', '.join(unknown)}; there are {', '.join(TARGETS)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    include = sysconfig.get_path("include")
    build = [CHECKOUT / "scripts/build-extension", include, _extension(args)]
    subprocess.run(build, env=os.environ | {"CC": "clang", "CFLAGS": _SANITIZE}, check=True)
    return sum(not _supervise(name, TARGETS[name], args) for name in args.targets or TARGETS)


def _extension(args):
    return args.folder / "_native.abi3.so"


def _supervise(name, target, args):
    """Whether the target came through without a fault."""
    import atheris

    corpus = args.folder / name
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    sanitized = {
        "LD_PRELOAD": os.path.join(atheris.path(), "asan_with_fuzzer.so"),
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=32:malloc_context_size=2",
        "PYTHONMALLOC": "malloc",  # else ASan cannot see the ends of small objects
    }
    command = [sys.executable, "-m", "tests.fuzz", "--worker", name, f"--folder={args.folder}"]
    command.append(f"--replay={args.replay}" if args.replay else f"--seconds={args.seconds}")
    environment = os.environ | (sanitized if target.is_native else {})
    if args.replay:
        return not subprocess.run(command, env=environment).returncode
    log = args.folder / f"{name}.log"
    with log.open("w") as file:
        status = subprocess.run(command, env=environment, stderr=file).returncode
    lines = log.read_text(errors="replace").splitlines()
    faults = [line for line in lines if line.startswith(("fault: ", "SUMMARY: "))]
    print(f"{name}: {f'stopped; see {log}' if status else lines[-1]}", *faults, sep="\n  ")
    return not (status or faults)


def _work(name, args):
    import atheris

    if "asan" in os.environ.get("LD_PRELOAD", ""):
        _load_extension(_extension(args))
        del os.environ["LD_PRELOAD"]
        os.RTLD_DEEPBIND = 0  # capstone asks for it, and ASan forbids it
    # The hook stays on, as bpfload imports much on first use.
    with atheris.instrument_imports(include=["bpfload"], enable_loader_override=False):
        from tests.fuzz import bounds
        from tests.fuzz.targets import TARGETS

        target, known = TARGETS[name], set()
        if args.replay:
            target.run(args.replay.read_bytes())
            return 0

        def attempt(data):
            try:
                # ASan's allocator needs all the address space; there libFuzzer bounds memory.
                memory = 0 if target.is_native else bounds.BYTES
                bounds.is_accepted(target.run, data, _SLOWDOWN * bounds.SECONDS, memory)
            except (Exception, bounds.Hang) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                fault = f"{name}-{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
                if fault not in known:
                    known.add(fault)
                    (args.folder / fault).write_bytes(data)
                    traceback.print_exc()
                    print(f"fault: {args.folder / fault}", file=sys.stderr)

        def mutate(data, most, seed):
            mutant = target.mutate(data, random.Random(seed)) if seed % 3 else None
            return atheris.Mutate(data, most) if mutant is None else mutant[:most]

        # The first use imports and instruments much, which should not count as fuzzing.
        attempt(target.seeds()[0])
        options = [f"-max_total_time={args.seconds}", f"-artifact_prefix={args.folder}/{name}-"]
        options += [
            "-max_len=32768",
            "-rss_limit_mb=1536",
            f"-malloc_limit_mb={bounds.BYTES >> 20}",
        ]
        atheris.Setup(["fuzz", *options, str(args.folder / name)], attempt, custom_mutator=mutate)
        atheris.Fuzz()


def _load_extension(path):
    import bpfload

    spec = importlib.util.spec_from_file_location("bpfload._native", path)
    sys.modules[spec.name] = bpfload._native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bpfload._native)


sys.exit(main())
