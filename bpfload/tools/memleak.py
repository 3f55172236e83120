"""The memory from malloc that is not freed, by who asked for it.

Each stack has the function that called the allocator. Its callers are only
right in code that keeps frame pointers (-fno-omit-frame-pointer).
"""

from bpfload.script import Counter, Hash, at_end, at_interval, cast, emit, on, task, user_stack

BINARY = "c"  # the library or program that has the allocator
TOP = 10  # how many stacks to show
INTERVAL = 0.0  # also report every so many seconds

blocks = Hash(size=1 << 18)  # by owner and address: the size, and the stack
_asking = Hash()  # the same by thread and function, as one allocator may call another
_moving = Hash()  # the same by thread, for the block that realloc is given
is_in_use = False


def allocator(*points, optional=False):
    return on(*(f"inlines=no;{point}" for point in points), binary=BINARY, optional=optional)


@allocator("malloc size=arg0")
@allocator("calloc size=(arg0 * arg1)", "valloc size=arg0", optional=True)
@allocator("aligned_alloc size=arg1", "memalign size=arg1", optional=True)
@allocator("posix_memalign size=arg2", optional=True)
def ask(function, size):
    global is_in_use
    is_in_use = True
    _asking[task, function] = int(size), user_stack()


@allocator("malloc%return")
@allocator("calloc%return", "valloc%return", optional=True)
@allocator("aligned_alloc%return", "memalign%return", optional=True)
def get(function, retval):
    asked = _asking.pop((task, function), None)
    if asked is not None and retval:
        blocks[key(retval)] = asked


@allocator("posix_memalign%return place=arg0", optional=True)
def get_aligned(function, retval, place):
    get(function, 0 if cast("int", retval) else cast("unsigned long *", place)[0])


@allocator("realloc block=arg0 size=arg1", optional=True)
def move(function, block, size):
    ask(function, size)
    # By the return, another thread may have been given the old address.
    if (old := blocks.pop(key(block), None)) is not None:
        _moving[task] = old


@allocator("realloc%return block=arg0 size=arg1", optional=True)
def get_moved(function, retval, block, size):
    get(function, retval)
    old = _moving.pop(task, None)
    if old is not None and size and not retval:  # it failed, so the old block stays
        blocks[key(block)] = old


@allocator("free block=arg0")
def free(block):
    blocks.pop(key(block), None)


def key(address):
    return task.tgid, task.self_exec_id, int(address)  # an execve brings new memory


@at_end
def report():
    sizes, counts = Counter(), Counter()
    for size, stack in blocks.values():
        sizes[stack] += size
        counts[stack] += 1
    print(f"{sizes.total()} bytes in {counts.total()} blocks, from {len(sizes)} stacks")
    if not is_in_use:
        print(f"nothing has called the allocator of {BINARY}; -x names another file")
    for stack, size in sizes.most_common(TOP):
        emit(bytes=size, blocks=counts[stack], stack=stack)


if INTERVAL:
    at_interval(INTERVAL)(report)
