"""Each time that TCP sends something again, a sign of loss.

That is done for no process, so all of the machine's connections are shown.
"""

import time
from socket import AF_INET

from bpfload.script import at_event, emit, formatted, on

PORT = 0  # show only the connections from or to this port

STATES = (
    "", "ESTABLISHED", "SYN_SENT", "SYN_RECV", "FIN_WAIT1", "FIN_WAIT2", "TIME_WAIT", "CLOSE",
    "CLOSE_WAIT", "LAST_ACK", "LISTEN", "CLOSING", "SYN_RECV",
)  # fmt: skip


@on("raw_tp:tcp_retransmit_skb", any_task=True)
def resend(sk, skb, err=0):  # newer kernels also tell of the attempts that fail
    if not err:
        by_family(sk.__sk_common, sk.__sk_common.skc_family, skb.len)


@on("raw_tp:tcp_retransmit_synack", any_task=True)
def answer_again(req):
    by_family(req.__req_common, req.rsk_ops.family, 0)


def by_family(ends, family, size):
    if family == AF_INET:
        show(ends, ends.skc_rcv_saddr, ends.skc_daddr, size)
    else:
        show(ends, ends.skc_v6_rcv_saddr, ends.skc_v6_daddr, size)


def show(ends, local, remote, size):
    rport = formatted(ends.skc_dport, "port")
    if PORT in (0, ends.skc_num, rport):
        emit(
            local=formatted(local, "ip"),
            lport=ends.skc_num,
            remote=formatted(remote, "ip"),
            rport=rport,
            bytes=size,
            state=STATES[ends.skc_state],
        )


@at_event
def add_time(event):
    emit(time=time.strftime("%H:%M:%S"), **event)
