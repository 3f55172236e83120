"""The table of section names. docs/reference/sections.md is generated from it."""
# ruff: noqa: E501

from __future__ import annotations

from bpfload.errors import FormatError
from bpfload.formats.abi.bpf import AttachType as At
from bpfload.formats.abi.bpf import ProgType as Prog
from bpfload.lang.model import ProbeEvent
from bpfload.objects import hook_forms, hooks
from bpfload.objects.hook_forms import HookForm
from bpfload.objects.hooks import Hook
from bpfload.objects.spec import BPF_F_SLEEPABLE, BPF_F_XDP_HAS_FRAGS
from bpfload.tuples import NamedTuple


class SectionRule(NamedTuple):
    names: tuple[str, ...]
    prog_type: Prog
    attach_type: At | None = None
    place: HookForm | None = None  # None: bpfload loads such programs, and does not attach them
    variant: tuple[str, int] | None = None  # a suffix of the name, and the flag that it sets


def _probe(text: str) -> Hook:
    from bpfload.lang.definitions import parse_probe

    return parse_probe(text)


def program_type(event: ProbeEvent | None) -> Prog:
    """Return the type of a program for a probe definition, given the event that it names."""
    kinds = {"tracepoint": Prog.TRACEPOINT, "raw_tp": Prog.RAW_TRACEPOINT, "timer": Prog.PERF_EVENT}
    return kinds.get(event.kind, Prog.KPROBE) if event else Prog.KPROBE


def _perf_tracepoint(text: str) -> Hook:
    group, event = (part.strip() for part in text.split(":"))
    if not group or not event:
        raise ValueError(text)
    if " " in event:
        raise FormatError(f"{text!r} has arguments, but no name", remedy=f"NAME={text}")
    return hooks.Tracepoint(group, event)


# perf's two forms have no name in front.
PERF_PROBE = SectionRule(
    (), Prog.KPROBE, None, HookForm("[KEY=VALUE;]EVENT=POINT [ARG]...", _probe)
)
PERF_TRACEPOINT = SectionRule((), Prog.TRACEPOINT, None, HookForm("GROUP:EVENT", _perf_tracepoint))

_SLEEPS, _FRAGS = (".s", BPF_F_SLEEPABLE), (".frags", BPF_F_XDP_HAS_FRAGS)
_KERNEL_FUNCTION = "[MODULE:|PROGRAM_ID:]FUNCTION"


def _by_btf(
    name: str, prog_type: Prog, attach_type: At | None, form: str, sleeps: bool
) -> SectionRule:
    place = hook_forms.btf_hook(name, form)
    return SectionRule((name,), prog_type, attach_type, place, _SLEEPS if sleeps else None)


def _cgroup(prog_type: Prog, attach_type: At, *names: str) -> SectionRule:
    return SectionRule(names, prog_type, attach_type, hook_forms.CGROUP)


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
    SectionRule(("kprobe",), Prog.KPROBE, None, hook_forms.kprobe(False)),
    SectionRule(("kretprobe",), Prog.KPROBE, None, hook_forms.kprobe(True)),
    SectionRule(("kprobe.multi",), Prog.KPROBE, At.TRACE_KPROBE_MULTI, hook_forms.kprobe(False, "GLOB")),
    SectionRule(("kretprobe.multi",), Prog.KPROBE, At.TRACE_KPROBE_MULTI, hook_forms.kprobe(True, "GLOB")),
    SectionRule(("kprobe.session",), Prog.KPROBE, At.TRACE_KPROBE_SESSION, hook_forms.kprobe(False, "GLOB")),
    SectionRule(("ksyscall",), Prog.KPROBE, None, hook_forms.ksyscall(False)),
    SectionRule(("kretsyscall",), Prog.KPROBE, None, hook_forms.ksyscall(True)),
    SectionRule(("uprobe",), Prog.KPROBE, None, hook_forms.uprobe(False), _SLEEPS),
    SectionRule(("uretprobe",), Prog.KPROBE, None, hook_forms.uprobe(True), _SLEEPS),
    SectionRule(("uprobe.multi",), Prog.KPROBE, At.TRACE_UPROBE_MULTI, hook_forms.uprobe(False, "BINARY:GLOB"), _SLEEPS),
    SectionRule(("uretprobe.multi",), Prog.KPROBE, At.TRACE_UPROBE_MULTI, hook_forms.uprobe(True, "BINARY:GLOB"), _SLEEPS),
    SectionRule(("uprobe.session",), Prog.KPROBE, At.TRACE_UPROBE_SESSION, hook_forms.UPROBE_SESSION, _SLEEPS),
    SectionRule(("usdt",), Prog.KPROBE, None, hook_forms.USDT, _SLEEPS),
    SectionRule(("tp", "tracepoint"), Prog.TRACEPOINT, None, hook_forms.TRACEPOINT, _SLEEPS),
    SectionRule(("raw_tp", "raw_tracepoint"), Prog.RAW_TRACEPOINT, None, hook_forms.RAW_TRACEPOINT, _SLEEPS),
    SectionRule(("raw_tp.w", "raw_tracepoint.w"), Prog.RAW_TRACEPOINT_WRITABLE, None, hook_forms.RAW_TRACEPOINT),
    _by_btf("tp_btf", Prog.TRACING, At.TRACE_RAW_TP, "EVENT", True),
    _by_btf("fentry", Prog.TRACING, At.TRACE_FENTRY, _KERNEL_FUNCTION, True),
    _by_btf("fexit", Prog.TRACING, At.TRACE_FEXIT, _KERNEL_FUNCTION, True),
    _by_btf("fsession", Prog.TRACING, At.TRACE_FSESSION, _KERNEL_FUNCTION, True),
    _by_btf("fentry.multi", Prog.TRACING, At.TRACE_FENTRY_MULTI, "[MODULE:]GLOB", True),
    _by_btf("fexit.multi", Prog.TRACING, At.TRACE_FEXIT_MULTI, "[MODULE:]GLOB", True),
    _by_btf("fsession.multi", Prog.TRACING, At.TRACE_FSESSION_MULTI, "[MODULE:]GLOB", True),
    _by_btf("fmod_ret", Prog.TRACING, At.MODIFY_RETURN, "[MODULE:]FUNCTION", True),
    _by_btf("freplace", Prog.EXT, None, "PROGRAM_ID:FUNCTION", False),
    _by_btf("lsm", Prog.LSM, At.LSM_MAC, "HOOK", True),
    SectionRule(("lsm_cgroup",), Prog.LSM, At.LSM_CGROUP, hook_forms.LSM_CGROUP),
    SectionRule(("iter",), Prog.TRACING, At.TRACE_ITER, hook_forms.ITERATOR, _SLEEPS),
    SectionRule(("struct_ops",), Prog.STRUCT_OPS, None, hook_forms.OPERATION, _SLEEPS),
    SectionRule(("perf_event",), Prog.PERF_EVENT, None, hook_forms.PERF_EVENT),
    SectionRule(("socket",), Prog.SOCKET_FILTER, None, hook_forms.SOCKET),
    SectionRule(("xdp",), Prog.XDP, At.XDP, hook_forms.XDP, _FRAGS),
    SectionRule(("tc", "classifier", "tc/ingress", "tcx/ingress"), Prog.SCHED_CLS, None, hook_forms.tc("ingress")),
    SectionRule(("tc/egress", "tcx/egress"), Prog.SCHED_CLS, None, hook_forms.tc("egress")),
    SectionRule(("sk_skb",), Prog.SK_SKB, None, hook_forms.SK_SKB),
    SectionRule(("sk_skb/stream_parser",), Prog.SK_SKB, At.SK_SKB_STREAM_PARSER, hook_forms.socket_map("stream_parser")),
    SectionRule(("sk_skb/stream_verdict",), Prog.SK_SKB, At.SK_SKB_STREAM_VERDICT, hook_forms.socket_map("stream_verdict")),
    SectionRule(("sk_skb/verdict",), Prog.SK_SKB, At.SK_SKB_VERDICT, hook_forms.socket_map("verdict")),
    SectionRule(("sk_msg",), Prog.SK_MSG, At.SK_MSG_VERDICT, hook_forms.socket_map("msg")),
    SectionRule(("sk_reuseport",), Prog.SK_REUSEPORT, At.SK_REUSEPORT_SELECT, hook_forms.REUSE_PORT),
    SectionRule(("sk_reuseport/migrate",), Prog.SK_REUSEPORT, At.SK_REUSEPORT_SELECT_OR_MIGRATE, hook_forms.REUSE_PORT),
    SectionRule(("sk_lookup",), Prog.SK_LOOKUP, At.SK_LOOKUP, hook_forms.NETWORK_NAMESPACE),
    SectionRule(("flow_dissector",), Prog.FLOW_DISSECTOR, At.FLOW_DISSECTOR, hook_forms.NETWORK_NAMESPACE),
    SectionRule(("netfilter",), Prog.NETFILTER, At.NETFILTER, hook_forms.NETFILTER),
    SectionRule(("netkit/primary",), Prog.SCHED_CLS, At.NETKIT_PRIMARY, hook_forms.NETKIT),
    SectionRule(("netkit/peer",), Prog.SCHED_CLS, At.NETKIT_PEER, hook_forms.NETKIT),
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
    SectionRule(("syscall",), Prog.SYSCALL),
    SectionRule(("xdp/devmap",), Prog.XDP, At.XDP_DEVMAP, None, _FRAGS),
    SectionRule(("xdp/cpumap",), Prog.XDP, At.XDP_CPUMAP, None, _FRAGS),
    SectionRule(("action",), Prog.SCHED_ACT),
    SectionRule(("lwt_in",), Prog.LWT_IN),
    SectionRule(("lwt_out",), Prog.LWT_OUT),
    SectionRule(("lwt_xmit",), Prog.LWT_XMIT),
    SectionRule(("lwt_seg6local",), Prog.LWT_SEG6LOCAL),
    SectionRule(("lirc_mode2",), Prog.LIRC_MODE2, At.LIRC_MODE2),
)  # fmt: skip


def spellings(rule: SectionRule) -> dict[str, int]:
    """Each name of a rule, and the program flags that it sets."""
    # A syscall program is always sleepable.
    names = dict.fromkeys(rule.names, BPF_F_SLEEPABLE if rule.prog_type == Prog.SYSCALL else 0)
    if rule.variant:
        suffix, flag = rule.variant
        for name in rule.names:
            kind, slash, rest = name.partition("/")
            names[kind + suffix + slash + rest] = flag
    return names
