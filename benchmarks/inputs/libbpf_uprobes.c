// The libbpf peer: OBJECT PROGRAM FUNCTION... runs PROGRAM with the object's only BPF program on
// each FUNCTION, and prints the first word of the object's .bss. One multi link has them all,
// which needs Linux 6.6.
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
	if (!object)
		return 1;
	struct bpf_program *program = bpf_object__next_program(object, NULL);
	if (bpf_program__set_expected_attach_type(program, BPF_TRACE_UPROBE_MULTI) ||
	    bpf_object__load(object))
		return 1;
	LIBBPF_OPTS(bpf_uprobe_multi_opts, options, .syms = (const char **)argv + 3, .cnt = argc - 3);
	struct bpf_link *link = bpf_program__attach_uprobe_multi(program, child, argv[2], NULL, &options);
	if (!link || write(gate[1], "", 1) != 1 || wait(NULL) != child)
		return 1;
	bpf_link__destroy(link);
	bpf_map_lookup_elem(bpf_object__find_map_fd_by_name(object, ".bss"), &zero, &total);
	printf("total %ld\n", total);
	return 0;
}
