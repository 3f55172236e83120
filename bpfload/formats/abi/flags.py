"""The flags of bpf(2) and of helpers, under the kernel's names."""

BPF_ANY, BPF_NOEXIST, BPF_EXIST = range(3)  # of an update of a map
BPF_F_NUMA_NODE, BPF_F_STACK_BUILD_ID = 1 << 2, 1 << 5  # of a map
BPF_F_LINK, BPF_F_VTYPE_BTF_OBJ_FD = 1 << 13, 1 << 15  # of a struct_ops map
BPF_F_USER_STACK = 1 << 8  # of the helpers that walk a stack
