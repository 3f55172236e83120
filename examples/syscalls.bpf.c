/* How many system calls does a command make?   bpfload run syscalls.bpf.c -- ls */
long calls;

__attribute__((section("raw_tp/sys_enter")))
int count(void *ctx) { __sync_fetch_and_add(&calls, 1); return 0; }
