#include "shared.h"

struct hidden { struct pair *back; } kept;
struct totals_map totals SEC(".maps");
long from_second = 20, zeroed[4];
int overridden = 200;
__weak int both_weak = 8;
extern const volatile short step;
static volatile int before = 5, count = 50;
JUMPS(second_tail);

static __noinline int local(void) { return ++count + before; }
static long add_one(__u32 index, void *context) { zeroed[0]++; return 0; }
int choice(void) { return 2000; }
__weak int weak_twice(void) { return 2 + BPF_CORE_READ((struct task_struct *)0, tgid); }
__noinline int scaled(int n) { return n * step; }
__noinline __hidden long sum(struct pair *pair) { return pair->first + pair->second; }

SEC("raw_tp") int second(void *ctx)
{
    struct task_struct *task = (void *)bpf_get_current_task();
    if (BPF_CORE_READ(task, tgid) != bpf_get_current_pid_tgid() >> 32 || !LINUX_KERNEL_VERSION)
        return 0;
    bpf_loop(4, add_one, 0, 0);
    zeroed[1] = &bpf_prog_fops != 0;
    return local() + weak_twice();
}

SEC("raw_tp") int second_tail(void *ctx) { return bpf_core_type_id_local(struct pair); }
#ifdef WITH_JUMPS
SEC("raw_tp") int jump(void *ctx) { bpf_tail_call(ctx, &jumps, 0); return 0; }
#endif
