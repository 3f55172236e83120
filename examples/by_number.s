# Count a command's system calls by number, with no compiler.
#
#   bpfload run by_number.s -- ls

    .map counts, array, key_size=4, value_size=8, max_entries=1024

    .section "raw_tp/sys_enter"
count:
    r2 = *(u64 *)(r1 + 8)           # the call's number
    *(u32 *)(r10 - 4) = r2          # a key is passed by address
    r2 = r10
    r2 += -4
    r1 = counts ll
    call bpf_map_lookup_elem
    if r0 == 0 goto done
    r1 = 1
    lock *(u64 *)(r0 + 0) += r1
done:
    r0 = 0
    exit
