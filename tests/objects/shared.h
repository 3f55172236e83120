/* What first.bpf.c and second.bpf.c have in common. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

struct task_struct { int tgid; } __attribute__((preserve_access_index));
struct pair { long first, second; struct hidden *more; };
struct totals_map {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 2);
    __type(key, int);
    __type(value, struct pair);
};
extern int LINUX_KERNEL_VERSION __kconfig;
extern const void bpf_prog_fops __ksym __weak;
char LICENSE[] SEC("license") = "GPL";

/* bpftool keeps the relocations of a weak map that has lost, so it is not given one. */
#ifdef WITH_JUMPS
struct jumps_map {
    __uint(type, BPF_MAP_TYPE_PROG_ARRAY);
    __uint(max_entries, 1);
    __uint(key_size, 4);
    __array(values, int(void *));
};
#define JUMPS(target) \
    int target(void *); \
    __weak struct jumps_map jumps SEC(".maps") = {.values = {target}}
#else
#define JUMPS(target)
#endif
