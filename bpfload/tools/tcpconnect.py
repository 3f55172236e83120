"""Each TCP connection that is asked for, as its SYN is sent.

It is shown whether or not the other side answers.
"""

from socket import AF_INET

from bpfload.script import emit, formatted, on, task

PORT = 0  # show only the connections to this port


@on("inlines=no;tcp_connect")
def connect(sk):
    ends = sk.__sk_common
    if ends.skc_family == AF_INET:
        show(ends, ends.skc_rcv_saddr, ends.skc_daddr)
    else:
        show(ends, ends.skc_v6_rcv_saddr, ends.skc_v6_daddr)


def show(ends, local, remote):
    rport = formatted(ends.skc_dport, "port")
    if PORT in (0, rport):
        emit(
            pid=task.pid,
            comm=task.comm,
            local=formatted(local, "ip"),
            lport=ends.skc_num,
            remote=formatted(remote, "ip"),
            rport=rport,
        )
