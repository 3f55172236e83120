"""libbpf's uprobe and USDT sections, on programs of our own."""

import pytest

import bpfload

PROGRAM = """
#define _SDT_HAS_SEMAPHORES 1
#include <sys/sdt.h>
unsigned short shop_sale_semaphore __attribute__((section(".probes")));
struct order { long pad; short price; } orders[2] = {{0, -7}, {0, 9}};
__attribute__((noipa)) int sell_one(struct order *order, unsigned char count) {
    if (shop_sale_semaphore)
        STAP_PROBE3(shop, sale, order->price, count, -5);
    return 1;
}
__attribute__((noipa)) int sell_two(int price, long count) {
    if (shop_sale_semaphore)
        STAP_PROBE3(shop, sale, price, count, 6);
    return 20;
}
int main(void) { return sell_one(orders, 200) + sell_two(-3, 1L << 40) - 21; }
"""
HEAD = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>
#include <bpf/usdt.bpf.h>
char LICENSE[] SEC("license") = "GPL";
"""


@pytest.mark.root
@pytest.mark.also_guest
@pytest.mark.parametrize("linking", ["-pie", "-no-pie"])
def test_usdt_arguments_and_semaphore(compile_bpf, compile_native, linking):
    shop = compile_native(PROGRAM, linking)
    source = """
    long seen[2][3], hits;
    SEC("usdt") int BPF_USDT(sale, long price, long count, long constant) {
        long *row = seen[hits++ & 1];
        row[0] = price; row[1] = count; row[2] = constant;
        return 0;
    }
    """
    with bpfload.load(compile_bpf(HEAD + source), attach={"sale": f"{shop}:shop:sale"}) as session:
        assert session.spawn([shop]).wait() == 0
        assert session.variables["seen"] == [[-7, 200, -5], [-3, 1 << 40, 6]]
        assert session.variables["hits"] == 2


@pytest.mark.root
@pytest.mark.also_guest
def test_uprobes_by_name_and_by_glob(compile_bpf, compile_native):
    shop = compile_native(PROGRAM)
    source = f"""
    long price, entries, results;
    SEC("uprobe/{shop}:sell_two") int BPF_KPROBE(one, int p) {{ price = p; return 0; }}
    SEC("uprobe.multi/{shop}:sell_*") int every(void *ctx) {{ entries++; return 0; }}
    SEC("uretprobe.multi/{shop}:sell_*")
    int BPF_KRETPROBE(back, int r) {{ results += r; return 0; }}
    """
    with bpfload.load(compile_bpf(HEAD + source)) as session:
        session.spawn([shop]).wait()
        assert [session.variables[name] for name in ("price", "entries", "results")] == [-3, 2, 21]


def test_a_wrong_usdt_name_gets_a_close_match(compile_bpf, compile_native):
    path = compile_bpf(HEAD + 'SEC("usdt") int f(void *ctx) { return 0; }')
    with pytest.raises(bpfload.ResolveError, match="try: shop:sale"):
        bpfload.plan(path, attach={"f": f"{compile_native(PROGRAM)}:shop:sail"})
