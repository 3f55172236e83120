"""The part of a section name, or of `--attach`, that follows the kind of hook."""

from __future__ import annotations

from collections.abc import Callable

from bpfload.objects import hooks
from bpfload.objects.hooks import Hook
from bpfload.tuples import NamedTuple

NETFILTER_FAMILIES = {"ipv4": 2, "ipv6": 10}
NETFILTER_CHAINS = ("prerouting", "input", "forward", "output", "postrouting")  # by number
_SKB_ROLES = ("stream_parser", "stream_verdict", "verdict")
_FORCE = "force=yes;"


class HookForm(NamedTuple):
    """`parse` raises ValueError for text that does not have the `form`."""

    form: str
    parse: Callable[[str], Hook]
    in_section: bool = True  # otherwise it depends on the machine, and only --attach gives it


class Incomplete(ValueError):
    """libbpf loads SEC("uprobe/readline"), and leaves it to the caller to say where."""


def _pair(text: str, separator: str) -> tuple[str, str]:
    first, _, second = map(str.strip, text.partition(separator))
    if not first or not second:
        raise Incomplete(text)
    return first, second


def _with_offset(text: str, is_return: bool) -> tuple[str, int]:
    name, plus, digits = text.rpartition("+")
    if not plus or name.endswith(("operator", "operator+")):
        return text, 0
    offset = int(digits, 0)
    if not name or not 0 <= offset < 1 << 63 or (offset and is_return):
        raise ValueError(text)
    return name.strip(), offset


def _address(text: str, bits: int) -> int:
    if int(text, 16) >> bits:
        raise ValueError(text)
    return int(text, 16)


def kprobe(is_return: bool, form: str = "") -> HookForm:
    def parse(text: str) -> Hook:
        if text.startswith("0x"):
            return hooks.Kprobe(text, 0, is_return, _address(text, 64))
        return hooks.Kprobe(*_with_offset(text, is_return), is_return)

    return HookForm(form or ("FUNCTION" if is_return else "FUNCTION[+OFFSET]"), parse)


def uprobe(is_return: bool, form: str = "") -> HookForm:
    def parse(text: str) -> Hook:
        binary, function = _pair(text, ":")
        if function.startswith("0x"):
            return hooks.Uprobe(binary, _address(function, 63), is_return)
        return hooks.UprobeByName(binary, *_with_offset(function, is_return), is_return)

    return HookForm(form or "BINARY:FUNCTION" + ("" if is_return else "[+OFFSET]"), parse)


def _uprobe_session(text: str) -> Hook:
    hook = uprobe(False).parse(text.removeprefix(_FORCE))
    assert isinstance(hook, hooks.Uprobe | hooks.UprobeByName)
    if isinstance(hook, hooks.UprobeByName) and hook.offset:
        raise ValueError(text)
    return hook._replace(force=text.startswith(_FORCE))


def ksyscall(is_return: bool) -> HookForm:
    return HookForm("SYSCALL", lambda name: hooks.Ksyscall(name, is_return))


def btf_hook(kind: str, form: str) -> HookForm:
    def parse(text: str) -> Hook:
        owner, _, name = text.rpartition(":")
        if owner.isdecimal():
            return hooks.BtfHook(kind, name, program_id=int(owner))
        return hooks.BtfHook(kind, name, owner or None)

    return HookForm(form, parse)


def _lsm_cgroup(text: str) -> Hook:
    name, _, folder = text.partition(":")
    if not name.isidentifier():
        raise ValueError(text)
    return hooks.BtfHook("lsm_cgroup", name, cgroup=folder)


def _iterator(text: str) -> Hook:
    name, _, walked = text.partition(":")
    return hooks.BtfHook("iter", name, map=walked or None)


def _operation(text: str) -> Hook:
    """In a section's name, what follows "struct_ops/" is as a rule only a remark."""
    return hooks.OpsMember(*_pair(text, "."))


def _usdt(text: str) -> Hook:
    binary, rest = _pair(text, ":")
    return hooks.Usdt(binary, *_pair(rest, ":"))


def _perf_event(text: str) -> Hook:
    event, _, rate = text.partition(":")
    unit, number = _pair(rate or "freq=99", "=")
    if unit not in ("freq", "period") or not 0 < int(number, 0) < 1 << 63:
        raise ValueError(text)
    if unit == "freq":
        return hooks.PerfEvent(event, frequency=int(number, 0))
    return hooks.PerfEvent(event, period=int(number, 0))


def tc(default: str) -> HookForm:
    def parse(text: str) -> Hook:
        interface, _, direction = text.partition(":")
        if direction not in ("", "ingress", "egress"):
            raise ValueError(text)
        return hooks.Tc(interface, (direction or default) == "egress")

    return HookForm("INTERFACE[:ingress|:egress]", parse, in_section=False)


def socket_map(role: str) -> HookForm:
    return HookForm("MAP", lambda name: hooks.SocketMap(name, role), in_section=False)


def _any_skb_role(text: str) -> Hook:
    name, role = _pair(text, ":")
    if role not in _SKB_ROLES:
        raise ValueError(text)
    return hooks.SocketMap(name, role)


def _reuse_port(text: str) -> Hook:
    pid, colon, fd = text.rpartition(":")
    hook = hooks.ReusePort(int(pid) if colon else 0, int(fd))
    if not all(0 <= number < 1 << 31 for number in hook):
        raise ValueError(text)
    return hook


def _network_namespace(text: str) -> Hook:
    if text == "self" or text.isdecimal():
        return hooks.NetworkNamespace(f"/proc/{'thread-self' if text == 'self' else text}/ns/net")
    return hooks.NetworkNamespace(text if "/" in text else f"/run/netns/{text}")


def _netfilter(text: str) -> Hook:
    family, rest = _pair(text.lower(), ":")
    chain, colon, digits = rest.partition(":")
    priority = int(digits) if colon else None
    # The kernel keeps the first and the last priority for itself.
    fits = -(1 << 31) < (priority or 0) < (1 << 31) - 1
    if family not in NETFILTER_FAMILIES or chain not in NETFILTER_CHAINS or not fits:
        raise ValueError(text)
    return hooks.Netfilter(family, chain, priority)


TRACEPOINT = HookForm(
    "GROUP/EVENT", lambda text: hooks.Tracepoint(*_pair(text.replace(":", "/"), "/"))
)
RAW_TRACEPOINT = HookForm("EVENT", hooks.RawTracepoint)
ITERATOR = HookForm("KIND[:MAP]", _iterator)
USDT = HookForm("BINARY:PROVIDER:NAME", _usdt)
OPERATION = HookForm("MAP.MEMBER", _operation)
PERF_EVENT = HookForm("EVENT[:freq=HZ|:period=N]", _perf_event, in_section=False)
SOCKET = HookForm("INTERFACE", hooks.Socket, in_section=False)
XDP = HookForm("INTERFACE", hooks.Xdp, in_section=False)
CGROUP = HookForm("CGROUP_PATH", hooks.Cgroup, in_section=False)
LSM_CGROUP = HookForm("HOOK[:CGROUP_PATH]", _lsm_cgroup)
UPROBE_SESSION = HookForm(f"[{_FORCE}]BINARY:GLOB", _uprobe_session)
NETKIT = HookForm("INTERFACE", hooks.Netkit, in_section=False)
NETFILTER = HookForm(
    f"{'|'.join(NETFILTER_FAMILIES)}:{'|'.join(NETFILTER_CHAINS)}[:PRIORITY]", _netfilter, False
)
NETWORK_NAMESPACE = HookForm("self|PID|NETNS_NAME|NETNS_PATH", _network_namespace, in_section=False)
SK_SKB = HookForm(f"MAP:{'|'.join(_SKB_ROLES)}", _any_skb_role, in_section=False)
REUSE_PORT = HookForm("[PID:]FD", _reuse_port, in_section=False)
