/* One augmenter for each shape of argument. Each adds captures to the draft. */
#pragma once

#include "state.h"

#define MAX_ITEMS 1024
#define CAPABILITY_VERSION_1 0x19980330
#define STACK_PAGES 8
#define PAGE 4096
#define X86_REGISTERS_SIZE 168
#define ARM64_REGISTERS_SIZE 272

#define AUGMENTER(name) static __noinline void name(struct draft *draft, struct step *step)

static __always_inline struct capture *next_capture(struct draft *draft)
{
	return (void *)draft->bytes + clamp(draft->size, RECORD_MAX);
}

static __always_inline void keep(struct draft *draft, u32 state, u32 size, u64 total)
{
	if (draft->size > RECORD_MAX)
		return;
	/* The last of the room goes to saying that there is no more. */
	if (draft->size + sizeof(struct capture) + size > RECORD_MAX)
		state = CAPTURE_MORE, size = 0;
	if (state == CAPTURE_UNREADABLE)
		draft->failed |= 1 << draft->step;
	*next_capture(draft) = (struct capture){draft->step, state, size, total >> 32 ? ~0 : total};
	draft->size += sizeof(struct capture) + padded(size);
}

static __always_inline void keep_bytes(struct draft *draft, u64 address, u64 size, u64 total)
{
	size = clamp(size, CAPTURE_MAX);
	if (bpf_probe_read_user(next_capture(draft) + 1, size, (void *)address))
		keep(draft, CAPTURE_UNREADABLE, 0, total);
	else
		keep(draft, CAPTURE_OK, size, total);
}

static __always_inline void keep_string(struct draft *draft, u64 address)
{
	long size = bpf_probe_read_user_str(next_capture(draft) + 1, PATH_MAX + 2, (void *)address);
	/* The size includes the NUL, except that older kernels give 0 for an empty string. */
	long length = size ? size - 1 : 0;

	if (size < 0)
		keep(draft, CAPTURE_UNREADABLE, 0, 0);
	else
		keep(draft, CAPTURE_OK, length > PATH_MAX ? PATH_MAX : length, length);
}

/* Fails, and says so in the draft, if the operand lies in memory that cannot be read. */
static __always_inline long evaluate(struct draft *draft, struct operand *operand, u64 *value)
{
	u64 base = draft->values[operand->from % VALUES], width = clamp(operand->width, 8);

	if (!operand->indirect) {
		*value = (base + operand->offset) << (64 - 8 * width) >> (64 - 8 * width);
		return 0;
	}
	*value = 0;
	if (!base || !bpf_probe_read_user(value, width, (void *)base + operand->offset))
		return 0;
	keep(draft, CAPTURE_UNREADABLE, 0, 0);
	return -1;
}

AUGMENTER(copy_string)
{
	u64 address = draft->values[step->address.from % VALUES];

	if (address)
		keep_string(draft, address);
}

AUGMENTER(copy_bytes)
{
	u64 address, count, bound, limit = step->limit ?: string_length;

	if (evaluate(draft, &step->address, &address) || !address ||
	    evaluate(draft, &step->count, &count) || evaluate(draft, &step->bound, &bound))
		return;
	if (step->count.form == BITS)
		count = (count + 7) / 8;
	else if (step->count.form == CAPABILITY_VERSION)
		count = count == CAPABILITY_VERSION_1 ? 1 : 2;
	u64 total = (count < bound ? count : bound) * step->unit;

	keep_bytes(draft, address, total < limit ? total : limit, total);
}

/* A walk along an array of pointers, or of iovecs, that are made of words of `width` bytes. */
struct walk {
	struct draft *draft;
	u64 address, width, bytes_left, count;
};

static __always_inline long next_word(struct walk *walk, u64 *word)
{
	*word = 0;
	if (bpf_probe_read_user(word, clamp(walk->width, 8), (void *)walk->address)) {
		keep(walk->draft, CAPTURE_UNREADABLE, 0, 0);
		return -1;
	}
	walk->address += walk->width;
	return 0;
}

static long next_string(u32 index, struct walk *walk)
{
	u64 address;

	if (next_word(walk, &address) || !address)
		return 1;
	if (index == MAX_ITEMS)
		keep(walk->draft, CAPTURE_MORE, 0, 0);
	else
		keep_string(walk->draft, address);
	return 0;
}

AUGMENTER(copy_strings)
{
	struct walk walk = {draft, draft->values[step->address.from % VALUES], step->unit};

	if (walk.address)
		bpf_loop(MAX_ITEMS + 1, next_string, &walk, 0);
}

/* Each iovec gives two captures: an empty one whose total is its length, and its data. */
static long next_iovec(u32 index, struct walk *walk)
{
	struct draft *draft = walk->draft;
	u64 base, length;

	if (index == MAX_ITEMS) {
		keep(draft, CAPTURE_MORE, 0, 0);
		return 1;
	}
	if (next_word(walk, &base) || next_word(walk, &length))
		return 1;
	u64 used = length < walk->bytes_left ? length : walk->bytes_left;

	walk->bytes_left -= used;
	keep(draft, CAPTURE_OK, 0, length);
	keep_bytes(draft, base, used < string_length ? used : string_length, used);
	return 0;
}

AUGMENTER(copy_iovec)
{
	struct walk walk = {draft, .width = step->unit};

	if (evaluate(draft, &step->address, &walk.address) || !walk.address ||
	    evaluate(draft, &step->count, &walk.count) ||
	    evaluate(draft, &step->bound, &walk.bytes_left))
		return;
	bpf_loop(clamp(walk.count, MAX_ITEMS + 1), next_iovec, &walk, 0);
}

static __always_inline struct step *switch_step(struct draft *draft, u32 number)
{
	draft->step = number;
	return &rule_at(draft->slot)->steps[clamp(number, MAX_STEPS - 1)];
}

/* The three steps before its own describe one message: the address, the data and the header. */
static long next_message(u32 index, struct walk *walk)
{
	struct draft *draft = walk->draft;
	u32 own = draft->step;
	struct step *header = switch_step(draft, own - 1);

	copy_bytes(draft, header);
	copy_bytes(draft, switch_step(draft, own - 3));
	copy_iovec(draft, switch_step(draft, own - 2));
	draft->step = own;
	draft->values[header->address.from % VALUES] += header->unit;
	return draft->size > RECORD_MAX;
}

/* An empty capture whose total is the number of messages, and then each of them. */
AUGMENTER(copy_messages)
{
	u64 *address = &draft->values[step->address.from % VALUES], first = *address, count, bound;
	struct walk walk = {draft};

	if (!first || evaluate(draft, &step->count, &count) || evaluate(draft, &step->bound, &bound))
		return;
	count = count < bound ? count : bound;
	keep(draft, CAPTURE_OK, 0, count);
	u32 failed = draft->failed;

	bpf_loop(clamp(count, MAX_ITEMS), next_message, &walk, 0);
	*address = first;
	/* What could not be read is tried again as a whole. */
	if (draft->failed != failed)
		draft->failed = failed | 1 << draft->step;
}

/* A climb from a file to the task's root, which fills draft->path from PATH_MAX backwards. */
struct climb {
	struct draft *draft;
	struct dentry *dentry, *root;
	struct vfsmount *mount, *root_mount;
	u64 arrived;
};

static long climb_once(u32 index, struct climb *climb)
{
	struct draft *draft = climb->draft;
	struct dentry *dentry = climb->dentry, *parent = BPF_CORE_READ(dentry, d_parent);
	struct vfsmount *vfsmount = climb->mount;
	u64 inner = __builtin_preserve_field_info(((struct mount *)0)->mnt, BPF_FIELD_BYTE_OFFSET);

	if (dentry == climb->root && vfsmount == climb->root_mount)
		return climb->arrived = 1;
	if (dentry == BPF_CORE_READ(vfsmount, mnt_root)) {
		struct mount *mount = (void *)vfsmount - inner;
		struct mount *above = BPF_CORE_READ(mount, mnt_parent);

		if (above == mount)
			return climb->arrived = 1;
		climb->dentry = BPF_CORE_READ(mount, mnt_mountpoint);
		climb->mount = (void *)above + inner;
		return 0;
	}
	u64 length = clamp(BPF_CORE_READ(dentry, d_name.len), PATH_MAX - 1);

	if (dentry == parent || length >= draft->path_start)
		return 1;
	draft->path_start -= length + 1;
	char *to = draft->path + clamp(draft->path_start, PATH_MAX);

	*to = '/';
	bpf_probe_read_kernel(to + 1, length, BPF_CORE_READ(dentry, d_name.name));
	climb->dentry = parent;
	return 0;
}

/* Name a pipe, socket or other file that is in no folder, as /proc/PID/fd does. */
static __always_inline void keep_pseudo_path(struct draft *draft, struct dentry *dentry)
{
	static const char pipe[] = "pipe:[%lu]", socket[] = "socket:[%lu]";
	static const char anonymous[] = "anon_inode:%s", unlinked[] = "/%s (deleted)";
	static const char other[] = "%s:[%lu]";
	struct super_block *super = BPF_CORE_READ(dentry, d_sb);
	u64 magic = BPF_CORE_READ(super, s_magic), name = (u64)BPF_CORE_READ(dentry, d_name.name);
	u64 type_and_inode[2] = {(u64)BPF_CORE_READ(super, s_type, name),
				 BPF_CORE_READ(dentry, d_inode, i_ino)};
	char *to = (char *)(next_capture(draft) + 1);
	long size;

	if (magic == NSFS_MAGIC) {
		struct ns_common *namespace = BPF_CORE_READ(dentry, d_inode, i_private);

		type_and_inode[0] = (u64)BPF_CORE_READ(namespace, ops, name);
	}
	if (magic == PIPEFS_MAGIC)
		size = bpf_snprintf(to, PATH_MAX, pipe, &type_and_inode[1], 8);
	else if (magic == SOCKFS_MAGIC)
		size = bpf_snprintf(to, PATH_MAX, socket, &type_and_inode[1], 8);
	else if (magic == ANON_INODE_FS_MAGIC)
		size = bpf_snprintf(to, PATH_MAX, anonymous, &name, 8);
	else if (BPF_CORE_READ(dentry, d_name.len) > 1)
		size = bpf_snprintf(to, PATH_MAX, unlinked, &name, 8);
	else
		size = bpf_snprintf(to, PATH_MAX, other, type_and_inode, 16);
	if (size > 0 && size <= PATH_MAX)
		keep(draft, CAPTURE_OK, size - 1, size - 1);
}

static __always_inline struct path *path_of(struct task_struct *task, s32 fd, u32 may_be_cwd)
{
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	struct fs_struct *fs = BPF_CORE_READ(task, fs);
	struct file *file = NULL;

	if (fd == AT_FDCWD && may_be_cwd)
		return &fs->pwd;
	if ((u32)fd < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(table, fd) + (u32)fd);
	return file ? &file->f_path : NULL;
}

AUGMENTER(copy_fd_path)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	struct path *path = path_of(task, draft->values[step->address.from % VALUES], step->unit);

	if (!path)
		return;
	struct dentry *dentry = BPF_CORE_READ(path, dentry);
	struct vfsmount *mount = BPF_CORE_READ(path, mnt);
	struct climb climb = {draft, dentry, BPF_CORE_READ(task, fs, root.dentry), mount,
			      BPF_CORE_READ(task, fs, root.mnt)};
	u64 end = PATH_MAX;

	if (dentry == BPF_CORE_READ(dentry, d_parent)) {
		if (dentry != BPF_CORE_READ(mount, mnt_root))
			return keep_pseudo_path(draft, dentry);
	} else if (!BPF_CORE_READ(dentry, d_hash.pprev)) {
		__builtin_memcpy(draft->path + end, " (deleted)", 10);
		end += 10;
	}
	draft->path_start = PATH_MAX;
	bpf_loop(PATH_MAX, climb_once, &climb, 0);
	if (!climb.arrived)
		return;
	if (draft->path_start == PATH_MAX)
		draft->path[--draft->path_start & (PATH_MAX - 1)] = '/';
	u64 start = clamp(draft->path_start, PATH_MAX), size = clamp(end - start, PATH_MAX);

	bpf_probe_read_kernel(next_capture(draft) + 1, size, draft->path + start);
	keep(draft, CAPTURE_OK, size, end - start);
}

static long next_page(u32 index, struct walk *walk)
{
	u64 size = clamp(PAGE - walk->address % PAGE, PAGE);

	if (bpf_probe_read_user(next_capture(walk->draft) + 1, size, (void *)walk->address))
		return 1;
	keep(walk->draft, CAPTURE_OK, size, size);
	walk->address += size;
	return 0;
}

/* The planner puts a call of python.bpf.c's walker in place of this, asm.refs.PYTHON_STACK. */
static u64 (*const python_stack)(u64 with_links) = (void *)0x7079;

/* The number of the Python stack, the registers, and the stack for as far as it can be read. */
__noinline int copy_stack(struct draft *draft)
{
	void *regs = (void *)bpf_task_pt_regs(bpf_get_current_task_btf());
	struct walk walk = {draft};

	if (!draft)
		return 0;
	draft->step = STACK_STEP;
	if (on_arm64)
		walk.address = ((struct pt_regs___arm64 *)regs)->sp;
	else
		walk.address = ((struct pt_regs___x86 *)regs)->sp;
	u64 size = on_arm64 ? ARM64_REGISTERS_SIZE : X86_REGISTERS_SIZE;
	u64 number = python_stack(0), *copy = (u64 *)(next_capture(draft) + 1);

	*copy = number;
	bpf_probe_read_kernel(copy + 1, size, regs);
	keep(draft, CAPTURE_OK, 8 + size, 8 + size);
	bpf_loop(STACK_PAGES, next_page, &walk, 0);
	return 0;
}

#define IS(wanted) (shapes & 1 << (wanted) && step->shape == (wanted))

/* These two are global, so that the verifier goes through each only once. */
__noinline int run_step(struct draft *draft, u32 number)
{
	if (!draft)
		return 0;
	struct step *step = switch_step(draft, number);

	if (IS(BYTES))
		copy_bytes(draft, step);
	else if (IS(STRING))
		copy_string(draft, step);
	else if (IS(STRINGS))
		copy_strings(draft, step);
	else if (IS(IOVEC))
		copy_iovec(draft, step);
	else if (IS(FD_PATH))
		copy_fd_path(draft, step);
	else if (IS(MESSAGES))
		copy_messages(draft, step);
	return 0;
}

__noinline int run_steps(struct draft *draft, u32 steps)
{
#pragma nounroll
	for (u32 number = 0; number < STACK_STEP && steps >> number; number++)
		if (steps >> number & 1)
			run_step(draft, number);
	return steps >> STACK_STEP ? copy_stack(draft) : 0;
}
