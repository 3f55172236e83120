"""Small programs whose result a test run gives."""

import bpfload

HEAD = """
#include <linux/bpf.h>
#include <stdbool.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>
#define KERNEL_TYPE __attribute__((preserve_access_index))
char LICENSE[] SEC("license") = "GPL";
"""


def result_of(path, program="test", **options):
    with bpfload.load(path, **options) as session:
        return session.programs[program].test_run().value
