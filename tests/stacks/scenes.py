"""A program that writes down its own stacks: scenes.py LIBRARY OUTPUT [SECONDS].

On the line at which it takes each, it also makes a system call with the scene's name. Given
SECONDS, it sleeps and computes there for that long too.
"""

import asyncio
import ctypes
import json
import os
import sys
import threading
import time
import traceback

library, output = ctypes.CDLL(sys.argv[1]), sys.argv[2]
seconds = float(sys.argv[3]) if sys.argv[3:] else 0


def note(scene, stack):
    """extract_stack has no qualified names, so they come from the same frames."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]
    names = [getattr(code, "co_qualname", code.co_name) for code in codes]
    frames = [[n, f.filename, f.lineno] for n, f in zip(names, stack[::-1], strict=True)]
    with open(output, "a") as file:
        print(json.dumps([scene, frames]), file=file)


def here(scene):
    path, end = f"/scene/{scene}", time.thread_time() + seconds
    busy = map(end.__lt__, iter(time.thread_time, None))
    _ = os.access(path, 0), time.sleep(seconds), any(busy), (stack := traceback.extract_stack())
    note(scene, stack)
    return 0


class Shop:
    def __init__(self, scene=None):
        if scene:
            here(scene)

    def order(self):
        return [
            (lambda: here("method"))()  # a call that spans lines
            for _ in range(1)
        ]


def inner_generator():
    try:
        yield here("generator")
    except KeyError:
        yield here("thrown")


def outer_generator():
    yield from inner_generator()


async def inner_coroutine():
    await asyncio.sleep(0)
    here("coroutine")


async def outer_coroutine():
    await inner_coroutine()


def called_back():
    return here("callback")


def recurse(depth):
    return recurse(depth - 1) if depth else here("deep")


def größe_大():
    sorted([1], key=lambda _: here("unicode"))


def main():
    Shop().order()
    for number in range(100):  # so that the call gets specialised
        Shop("constructor" if number == 99 else None)
    generator = outer_generator()
    next(generator)
    generator.throw(KeyError())
    asyncio.run(outer_coroutine())
    library.outer_c(ctypes.CFUNCTYPE(ctypes.c_int)(called_back))
    recurse(200)
    größe_大()
    thread = threading.Thread(target=here, args=("thread",))
    thread.start()
    thread.join()
    # Each code object is freed before the next, which gets its address and those of its texts.
    for number in range(4):
        source = f"def made{number}(): here('made{number}')\nmade{number}()"
        exec(compile(source, f"<made:{number}>", "exec"), names := {"here": here})
        names.clear()
    exec(compile("x = y = 1\n" * 2000 + "here('long')", "/é" * 100, "exec"), {"here": here})
    if os.fork() == 0:
        os._exit(here("forked"))
    os.wait()


main()
