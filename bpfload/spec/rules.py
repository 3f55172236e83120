"""The table of section names. docs/sections.md is generated from it."""
# ruff: noqa: E501

from __future__ import annotations

from typing import NamedTuple

from bpfload.abi.bpf import AttachType as At
from bpfload.abi.bpf import ProgType as Prog
from bpfload.spec import hooks, places
from bpfload.spec.hooks import Hook
from bpfload.spec.model import BPF_F_SLEEPABLE, BPF_F_XDP_HAS_FRAGS
from bpfload.spec.places import Place


class Rule(NamedTuple):
    names: tuple[str, ...]
    prog_type: Prog
    attach_type: At | None = None
    place: Place | None = None  # None: bpfload loads such programs, and does not attach them
    variant: tuple[str, int] | None = None  # a suffix of the name, and the flag that it sets


def _probe(text: str) -> Hook:
    from bpfload.probe.grammar import parse_probe

    return parse_probe(text)


def _perf_tracepoint(text: str) -> Hook:
    group, event = (part.strip() for part in text.split(":"))
    if not group or not event:
        raise ValueError(text)
    return hooks.Tracepoint(group, event)


# perf's two forms have no name in front.
PERF_PROBE = Rule((), Prog.KPROBE, None, Place("[KEY=VALUE;]EVENT=POINT [ARG]...", _probe))
PERF_TRACEPOINT = Rule((), Prog.TRACEPOINT, None, Place("GROUP:EVENT", _perf_tracepoint))

_SLEEPS, _FRAGS = (".s", BPF_F_SLEEPABLE), (".frags", BPF_F_XDP_HAS_FRAGS)
_KERNEL_FUNCTION = "[MODULE:|PROGRAM_ID:]FUNCTION"


def _by_btf(name: str, prog_type: Prog, attach_type: At | None, form: str, sleeps: bool) -> Rule:
    place = places.btf_hook(name, form)
    return Rule((name,), prog_type, attach_type, place, _SLEEPS if sleeps else None)


def _cgroup(prog_type: Prog, attach_type: At, *names: str) -> Rule:
    return Rule(names, prog_type, attach_type, places.CGROUP)


_SOCKET_ADDRESS_HOOKS = {
    f"cgroup/{call}{suffix}": At[template.format(call.upper())]
    for call in ("bind", "connect", "sendmsg", "recvmsg", "getpeername", "getsockname")
    for suffix, template in (
        ("4", "CGROUP_UDP4_{}" if call.endswith("msg") else "CGROUP_INET4_{}"),
        ("6", "CGROUP_UDP6_{}" if call.endswith("msg") else "CGROUP_INET6_{}"),
        ("_unix", "CGROUP_UNIX_{}"),
    )
    if (call, suffix) != ("bind", "_unix")
}

RULES = (
    PERF_PROBE,
    PERF_TRACEPOINT,
    Rule(("kprobe",), Prog.KPROBE, None, places.kprobe(False)),
    Rule(("kretprobe",), Prog.KPROBE, None, places.kprobe(True)),
    Rule(("kprobe.multi",), Prog.KPROBE, At.TRACE_KPROBE_MULTI, places.kprobe(False, "GLOB")),
    Rule(("kretprobe.multi",), Prog.KPROBE, At.TRACE_KPROBE_MULTI, places.kprobe(True, "GLOB")),
    Rule(("kprobe.session",), Prog.KPROBE, At.TRACE_KPROBE_SESSION, places.kprobe(False, "GLOB")),
    Rule(("ksyscall",), Prog.KPROBE, None, places.ksyscall(False)),
    Rule(("kretsyscall",), Prog.KPROBE, None, places.ksyscall(True)),
    Rule(("uprobe",), Prog.KPROBE, None, places.uprobe(False), _SLEEPS),
    Rule(("uretprobe",), Prog.KPROBE, None, places.uprobe(True), _SLEEPS),
    Rule(("uprobe.multi",), Prog.KPROBE, At.TRACE_UPROBE_MULTI, places.uprobe(False, "BINARY:GLOB"), _SLEEPS),
    Rule(("uretprobe.multi",), Prog.KPROBE, At.TRACE_UPROBE_MULTI, places.uprobe(True, "BINARY:GLOB"), _SLEEPS),
    Rule(("usdt",), Prog.KPROBE, None, places.USDT, _SLEEPS),
    Rule(("tp", "tracepoint"), Prog.TRACEPOINT, None, places.TRACEPOINT),
    Rule(("raw_tp", "raw_tracepoint"), Prog.RAW_TRACEPOINT, None, places.RAW_TRACEPOINT),
    Rule(("raw_tp.w", "raw_tracepoint.w"), Prog.RAW_TRACEPOINT_WRITABLE, None, places.RAW_TRACEPOINT),
    _by_btf("tp_btf", Prog.TRACING, At.TRACE_RAW_TP, "EVENT", False),
    _by_btf("fentry", Prog.TRACING, At.TRACE_FENTRY, _KERNEL_FUNCTION, True),
    _by_btf("fexit", Prog.TRACING, At.TRACE_FEXIT, _KERNEL_FUNCTION, True),
    _by_btf("fmod_ret", Prog.TRACING, At.MODIFY_RETURN, "[MODULE:]FUNCTION", True),
    _by_btf("freplace", Prog.EXT, None, "PROGRAM_ID:FUNCTION", False),
    _by_btf("lsm", Prog.LSM, At.LSM_MAC, "HOOK", True),
    Rule(("iter",), Prog.TRACING, At.TRACE_ITER, places.ITERATOR, _SLEEPS),
    Rule(("perf_event",), Prog.PERF_EVENT, None, places.PERF_EVENT),
    Rule(("socket",), Prog.SOCKET_FILTER, None, places.SOCKET),
    Rule(("xdp",), Prog.XDP, At.XDP, places.XDP, _FRAGS),
    Rule(("tc", "classifier", "tc/ingress", "tcx/ingress"), Prog.SCHED_CLS, None, places.tc("ingress")),
    Rule(("tc/egress", "tcx/egress"), Prog.SCHED_CLS, None, places.tc("egress")),
    _cgroup(Prog.CGROUP_SKB, At.CGROUP_INET_INGRESS, "cgroup_skb/ingress", "cgroup/skb"),
    _cgroup(Prog.CGROUP_SKB, At.CGROUP_INET_EGRESS, "cgroup_skb/egress"),
    _cgroup(Prog.CGROUP_SOCK, At.CGROUP_INET_SOCK_CREATE, "cgroup/sock_create", "cgroup/sock"),
    _cgroup(Prog.CGROUP_SOCK, At.CGROUP_INET_SOCK_RELEASE, "cgroup/sock_release"),
    _cgroup(Prog.CGROUP_SOCK, At.CGROUP_INET4_POST_BIND, "cgroup/post_bind4"),
    _cgroup(Prog.CGROUP_SOCK, At.CGROUP_INET6_POST_BIND, "cgroup/post_bind6"),
    *(_cgroup(Prog.CGROUP_SOCK_ADDR, hook, name) for name, hook in _SOCKET_ADDRESS_HOOKS.items()),
    _cgroup(Prog.CGROUP_SYSCTL, At.CGROUP_SYSCTL, "cgroup/sysctl"),
    _cgroup(Prog.CGROUP_SOCKOPT, At.CGROUP_GETSOCKOPT, "cgroup/getsockopt"),
    _cgroup(Prog.CGROUP_SOCKOPT, At.CGROUP_SETSOCKOPT, "cgroup/setsockopt"),
    _cgroup(Prog.CGROUP_DEVICE, At.CGROUP_DEVICE, "cgroup/dev"),
    _cgroup(Prog.SOCK_OPS, At.CGROUP_SOCK_OPS, "sockops"),
    Rule(("syscall",), Prog.SYSCALL),
    Rule(("xdp/devmap",), Prog.XDP, At.XDP_DEVMAP, None, _FRAGS),
    Rule(("xdp/cpumap",), Prog.XDP, At.XDP_CPUMAP, None, _FRAGS),
    Rule(("action",), Prog.SCHED_ACT),
    Rule(("netkit/primary",), Prog.SCHED_CLS, At.NETKIT_PRIMARY),
    Rule(("netkit/peer",), Prog.SCHED_CLS, At.NETKIT_PEER),
    Rule(("lwt_in",), Prog.LWT_IN),
    Rule(("lwt_out",), Prog.LWT_OUT),
    Rule(("lwt_xmit",), Prog.LWT_XMIT),
    Rule(("lwt_seg6local",), Prog.LWT_SEG6LOCAL),
    Rule(("sk_skb",), Prog.SK_SKB),
    Rule(("sk_skb/stream_parser",), Prog.SK_SKB, At.SK_SKB_STREAM_PARSER),
    Rule(("sk_skb/stream_verdict",), Prog.SK_SKB, At.SK_SKB_STREAM_VERDICT),
    Rule(("sk_skb/verdict",), Prog.SK_SKB, At.SK_SKB_VERDICT),
    Rule(("sk_msg",), Prog.SK_MSG, At.SK_MSG_VERDICT),
    Rule(("sk_reuseport",), Prog.SK_REUSEPORT, At.SK_REUSEPORT_SELECT),
    Rule(("sk_reuseport/migrate",), Prog.SK_REUSEPORT, At.SK_REUSEPORT_SELECT_OR_MIGRATE),
    Rule(("sk_lookup",), Prog.SK_LOOKUP, At.SK_LOOKUP),
    Rule(("flow_dissector",), Prog.FLOW_DISSECTOR, At.FLOW_DISSECTOR),
    Rule(("lirc_mode2",), Prog.LIRC_MODE2, At.LIRC_MODE2),
    Rule(("netfilter",), Prog.NETFILTER, At.NETFILTER),
)  # fmt: skip


def spellings(rule: Rule) -> dict[str, int]:
    """Each name of a rule, and the program flags that it sets."""
    # A syscall program is always sleepable.
    names = dict.fromkeys(rule.names, BPF_F_SLEEPABLE if rule.prog_type == Prog.SYSCALL else 0)
    if rule.variant:
        suffix, flag = rule.variant
        for name in rule.names:
            kind, slash, rest = name.partition("/")
            names[kind + suffix + slash + rest] = flag
    return names
