/* Builds a linked list in an arena, for Python to walk. It needs clang 19 and Linux 6.9.
 *
 *   CLANG=clang-19 bpfload check squares.bpf.c
 *
 * docs/reference/shared-memory.md has the Python.
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#define __arena __attribute__((address_space(1)))

char LICENSE[] SEC("license") = "GPL";

struct {
	__uint(type, 33); /* BPF_MAP_TYPE_ARENA */
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 64); /* pages */
} heap SEC(".maps");

struct node {
	struct node __arena *next;
	long square;
};

void __arena *bpf_arena_alloc_pages(void *map, void __arena *address, __u32 pages, int numa_node,
				    __u64 flags) __ksym;

struct node __arena *__arena head;
long __arena counter = 1;

SEC("syscall")
int push(void *ctx)
{
	struct node __arena *node = bpf_arena_alloc_pages(&heap, NULL, 1, -1, 0);

	if (!node)
		return 1;
	node->square = counter * counter;
	node->next = head;
	head = node;
	counter++;
	return 0;
}
