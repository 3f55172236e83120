"""Tells a program's own functions from those of its compiler, its language and its libraries."""

from __future__ import annotations

import re

# Compilers and run times call these by themselves. A tree leaves them out.
_PLUMBING = re.compile(
    r"_?mcount|_+(fentry__|cyg_profile_func_.*|stack_chk_fail|tls_get_addr|errno_location"
    r"|ctype_\w+_loc|cxa_.*|Unwind_.*|clang_call_terminate|(a|ub|t|ka|kc)san_.*|sanitizer_.*"
    r"|rust_\w*alloc\w*)|core::(ptr::drop_in_place|ops::function::)\b.*"
    r"|operator (new|delete)\b.*|std::.*::_M_\w+(<.*>)?"  # and the insides of libstdc++'s templates
    r"|(thread-local|TLS) (wrapper|init\w*) .*|<?core::(result::Result|option::Option)\b.*"
    r"|runtime\.(?!(chansend|chanrecv|selectgo|gopanic)[12]?$).*|(runtime/)?internal/.*"
)
# The same of the kernel. Probing the first kinds could also take a lock twice, or recurse.
_KERNEL_PLUMBING = re.compile(
    r"_*(raw_(spin|res_spin|read|write)_|(native_|pv_|resilient_)?queued_|rcu_|preempt_|bpf_"
    r"|migrate_(en|dis)able|switch_to$|local_bh_|might_|cond_resched|dynamic_(cond|might)_"
    r"|check_object_size|fortify_|traceiter_|SCT__|lock_(acquire|release)$|lockdep_"
    r"|refcount_warn|list_\w+_valid|warn_printk|x86_return_thunk)|.*(_nofault|\.cold.*)$"
)
_STANDARD_LIBRARIES = re.compile(
    r"((std|__gnu_cxx)::|operator (new|delete))"
    r"|(<?(&(mut )?)?(core|alloc|hashbrown)::|<std::|<[^:]* as (core|alloc|std)::)"
    r"|((bufio|bytes|compress|container|context|crypto|database|encoding|errors|fmt|hash|io"
    r"|log|maps|math|net|os|path|reflect|regexp|runtime|slices|sort|strconv|strings|sync|syscall"
    r"|text|time|unicode)(/[\w/]+)?\.(?!(isra|constprop|part|cold|lto_priv|llvm)\b))"
)
_SYSTEM_SOURCES = re.compile(r"/usr/(include|lib)/|/rustc/|.*/(include/c\+\+|sysroot/usr/include)/")


def is_plumbing(name: str, in_kernel: bool) -> bool:
    return bool(_PLUMBING.fullmatch(name) or (in_kernel and _KERNEL_PLUMBING.match(name)))


def is_standard(name: str) -> bool:
    """Whether a function belongs to the standard library of C++, Rust or Go."""
    return bool(_STANDARD_LIBRARIES.match(name))


def is_from_system_header(file: str, in_kernel: bool) -> bool:
    """The kernel's headers hold most of its inlined calls, and those do the least."""
    return file.endswith(".h") if in_kernel else bool(_SYSTEM_SOURCES.match(file))
