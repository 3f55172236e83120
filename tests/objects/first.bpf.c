#include "shared.h"

extern struct totals_map totals SEC(".maps");
extern long from_second, zeroed[4];
extern int scaled(int n);
extern __hidden long sum(struct pair *pair);
char odd = 1;
__weak int overridden = 100;
__weak int both_weak = 7;
const volatile short step = 3;
static volatile int count = 10;
JUMPS(first_tail);

__weak int choice(void) { return 1000 + count; }
__weak int weak_twice(void) { return 1; }
static __noinline int local(void) { return ++count; }
static long add_step(__u32 index, void *context) { zeroed[3] += step; return 0; }

SEC("raw_tp") int first(void *ctx)
{
    int key = 1;
    struct pair *pair = bpf_map_lookup_elem(&totals, &key);
    if (!pair || !LINUX_KERNEL_VERSION)
        return 0;
    pair->first = from_second + odd;
    pair->second = overridden + both_weak;
    bpf_loop(2, add_step, 0, 0);
    return sum(pair) + scaled(local()) + choice() + weak_twice();
}

SEC("raw_tp") int first_tail(void *ctx) { return bpf_core_type_id_local(struct pair); }
