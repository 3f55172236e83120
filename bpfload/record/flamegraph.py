"""A flame graph as one HTML page that needs nothing else."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from importlib import resources

from bpfload import text
from bpfload.record.profile import ProfileFunction, ProfileStack, without_interpreter
from bpfload.record.views import View, wait_label

# A frame's name, its kind (which the page turns into a colour), and a remark.
_Frame = tuple[str, str, str]


def page(title: str, views: Sequence[View]) -> str:
    frames: dict[_Frame, int] = {}
    graphs = [_graph(view, frames) for view in views]
    shown = [[text.printable(part) for part in frame] for frame in frames]
    content = {"title": text.printable(title), "frames": shown, "views": graphs}
    # With no "<" in it, nothing in a name can end the script element that holds the data.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    template = resources.files("bpfload.record").joinpath("flamegraph.html").read_text("utf-8")
    return template.replace("@DATA@", data)


def _graph(view: View, frames: dict[_Frame, int]) -> dict[str, object]:
    """With Python frames it has a second tree, `bare`, which lacks the interpreter's own."""
    title = text.printable(view.title)
    graph = {"title": title, "timed": view.in_nanoseconds, "nodes": _nodes(view, frames)}
    if any(function.language for stack in view.weights for function in stack.functions):
        bare = Counter[ProfileStack]()
        for stack, weight in view.weights.items():
            bare[stack._replace(functions=(*without_interpreter(stack.functions),))] += weight
        graph["bare"] = _nodes(view._replace(weights=bare), frames)
    return graph


def _nodes(view: View, frames: dict[_Frame, int]) -> list[list[int]]:
    """The tree in preorder: each node's depth, frame, weight, and weight off the CPU."""
    nodes = [[0, frames.setdefault(("all", "root", ""), len(frames)), 0, 0]]
    paths = sorted((_path(s, view), w, s.event in view.waits) for s, w in view.weights.items())
    previous: list[_Frame] = []
    branch = nodes[:]
    for path, weight, waiting in paths:
        pairs = enumerate(zip(path, previous, strict=False))
        shared = next((n for n, (a, b) in pairs if a != b), min(len(path), len(previous)))
        del branch[shared + 1 :]
        for frame in path[shared:]:
            nodes.append([len(branch), frames.setdefault(frame, len(frames)), 0, 0])
            branch.append(nodes[-1])
        for node in branch:
            node[2] += weight
            node[3] += weight if waiting else 0
        previous = path
    return nodes


def _path(stack: ProfileStack, view: View) -> list[_Frame]:
    path = [(stack.comm, "root", ""), *map(_frame, reversed(stack.functions))]
    if stack.event in view.waits:
        path.append((wait_label(stack), "wait", ""))
        if stack.waker:
            path.append((f"woken by {stack.waker}", "wait", ""))
    return path


def _frame(function: ProfileFunction) -> _Frame:
    if function.language:
        return function.label, function.language, function.dso or ""
    remark = f"{function.file_name}, inlined" if function.inlined else function.file_name
    return function.label, "kernel" if function.is_kernel else "user", remark
