/* Spends much of its time inside the system call that updates a BPF map. */
#include <linux/bpf.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static char value[1 << 18];

int main(void)
{
	union bpf_attr map = {.map_type = BPF_MAP_TYPE_ARRAY, 4, sizeof(value), 1};
	int key = 0, fd = syscall(SYS_bpf, BPF_MAP_CREATE, &map, sizeof(map));
	union bpf_attr update = {.map_fd = fd, .key = (long)&key, .value = (long)value};

	for (clock_t end = clock() + CLOCKS_PER_SEC / 3; clock() < end;)
		if (syscall(SYS_bpf, BPF_MAP_UPDATE_ELEM, &update, sizeof(update)))
			return 1;
	return 0;
}
