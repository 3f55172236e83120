// Sums three values at each hit: through a prologue if SECTION is defined, and otherwise by hand.
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "GPL";
long total;

#ifdef SECTION
SEC(SECTION) int sum(void *ctx, int err, int id, long uid, int delta)
{
	if (!err)
		total += id + uid + delta;
	return 0;
}
#else
SEC("uprobe") int BPF_KPROBE(sum, char *request, int delta)
{
	long *owner, uid;
	int id;
	if (!bpf_probe_read_user(&id, sizeof id, request + 20) &&
	    !bpf_probe_read_user(&owner, sizeof owner, request + 24) &&
	    !bpf_probe_read_user(&uid, sizeof uid, owner))
		total += id + uid + delta;
	return 0;
}
#endif
