/*
 * with_libbpf run OBJECT COMMAND   attach, run the command, and print the first long of .bss
 * with_libbpf check OBJECT...      load each object, and print how many programs loaded
 */
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int run(const char *path, char **command)
{
	struct bpf_object *object = bpf_object__open(path);
	struct bpf_program *program;
	long calls;
	int zero = 0;

	if (!object || bpf_object__load(object))
		return 1;
	bpf_object__for_each_program(program, object)
		if (!bpf_program__attach(program))
			return 1;
	if (!fork())
		_exit(execv(command[0], command));
	wait(NULL);
	if (bpf_map_lookup_elem(bpf_object__find_map_fd_by_name(object, ".bss"), &zero, &calls))
		return 1;
	printf("calls = %ld\n", calls);
	return 0;
}

/* Load one program, or all for -1. Gives how many the object has, or minus that on failure. */
static int load(const char *path, int only)
{
	struct bpf_object *object = bpf_object__open(path);
	struct bpf_program *program;
	struct bpf_map *map;
	int count = 0, error;

	/* The tools size these as they start, and bpfload has defaults. */
	bpf_object__for_each_map(map, object) {
		if (bpf_map__type(map) != BPF_MAP_TYPE_STACK_TRACE)
			continue;
		bpf_map__set_value_size(map, bpf_map__value_size(map) ?: 127 * sizeof(long));
		bpf_map__set_max_entries(map, bpf_map__max_entries(map) ?: 1024);
	}
	bpf_object__for_each_program(program, object) {
		bpf_program__set_autoload(program, only < 0 || only == count);
		count++;
	}
	error = bpf_object__load(object);
	bpf_object__close(object);
	return error ? -count : count;
}

int main(int argc, char **argv)
{
	int loaded = 0;

	libbpf_set_print(NULL);
	if (!strcmp(argv[1], "run"))
		return run(argv[2], argv + 3);
	for (int i = 2; i < argc; i++) {
		int count = load(argv[i], -1);

		/* libbpf loads all or nothing, so only this finds which programs are at fault. */
		for (int only = 0; only < -count; only++)
			loaded += load(argv[i], only) > 0;
		loaded += count > 0 ? count : 0;
	}
	printf("%d\n", loaded);
	return 0;
}
