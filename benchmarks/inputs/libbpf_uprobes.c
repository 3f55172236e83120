// The libbpf peer: OBJECT PROGRAM FUNCTION... runs PROGRAM with the object's only BPF program on
// each FUNCTION, and prints the first word of the object's .bss.
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int gate[2], zero = 0;
	char ignored;
	long total;

	if (pipe(gate))
		return 1;
	pid_t child = fork();
	if (!child) {
		close(gate[1]);
		if (read(gate[0], &ignored, 1) == 1)
			execl(argv[2], argv[2], NULL);
		return 1;
	}
	struct bpf_object *object = bpf_object__open(argv[1]);
	if (!object || bpf_object__load(object))
		return 1;
	struct bpf_link *links[argc];
	for (int i = 3; i < argc; i++) {
		LIBBPF_OPTS(bpf_uprobe_opts, options, .func_name = argv[i]);
		links[i] = bpf_program__attach_uprobe_opts(
			bpf_object__next_program(object, NULL), child, argv[2], 0, &options);
		if (!links[i])
			return 1;
	}
	if (write(gate[1], "", 1) != 1 || wait(NULL) != child)
		return 1;
	for (int i = 3; i < argc; i++)
		bpf_link__destroy(links[i]);
	bpf_map_lookup_elem(bpf_object__find_map_fd_by_name(object, ".bss"), &zero, &total);
	printf("total %ld\n", total);
	return 0;
}
