"""Each TCP connection as it closes: its owner, bytes and duration.

`sent` is the data that the other side has acknowledged. Connections that
are older than the tool are not shown. One that closed before it was
accepted has no owner, and so only -a shows it.
"""

from socket import AF_INET, IPPROTO_TCP

from bpfload.script import Hash, cast, emit, formatted, is_system_wide, is_traced, now, on, task

PORT = 0  # show only the connections from or to this port

SYN_SENT, FIN_WAIT1, FIN_WAIT2, CLOSE, LAST_ACK, LISTEN, CLOSING = 2, 4, 5, 7, 9, 10, 11
GOT_FIN = 1 << 1  # the kernel's SOCK_DONE
_born, _owners = Hash(size=1 << 17), Hash(size=1 << 17)


@on("raw_tp:inet_sock_set_state", any_task=True)
def change(sk, oldstate, newstate):
    if sk.sk_protocol != IPPROTO_TCP:
        return
    ends = sk.__sk_common
    if newstate == CLOSE and ends.skc_family == AF_INET:
        close(sk, oldstate, ends.skc_rcv_saddr, ends.skc_daddr)
    elif newstate == CLOSE:
        close(sk, oldstate, ends.skc_v6_rcv_saddr, ends.skc_v6_daddr)
    elif newstate == SYN_SENT and is_traced():
        _born[sk] = now(), True
        _owners[sk] = task.pid, task.comm
    elif oldstate == LISTEN:  # a new socket starts as a copy of its listener
        _born[sk] = now(), False


@on("inet_csk_accept%return")
def accept(retval):
    if retval in _born:
        _owners[retval] = task.pid, task.comm


def close(sk, state, local, remote):
    pid, comm = _owners.pop(sk, (None, None))
    born, has_called = _born.pop(sk, (None, False))
    if born is None or (pid is None and not is_system_wide()):
        return
    tcp = cast("struct tcp_sock *", sk)
    lport = formatted(tcp.inet_conn.icsk_inet.inet_sport, "port")
    rport = formatted(sk.__sk_common.skc_dport, "port")
    if PORT not in (0, lport, rport):
        return
    # The kernel counts a SYN or a FIN as a byte.
    has_ended = state in (FIN_WAIT1, FIN_WAIT2, LAST_ACK, CLOSING) and tcp.snd_una == tcp.write_seq
    emit(
        pid=pid,
        comm=comm,
        local=formatted(local, "ip"),
        lport=lport,
        remote=formatted(remote, "ip"),
        rport=rport,
        sent=max(tcp.bytes_acked - has_called - has_ended, 0),
        received=tcp.bytes_received - bool(sk.__sk_common.skc_flags & GOT_FIN),
        ms=round((now() - born) / 1e6, 3),
    )
