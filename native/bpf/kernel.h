/* The little that these programs know of the kernel. CO-RE finds the true offsets. */
#pragma once

#include "../trace_wire.h"

typedef u8 __u8;
typedef u16 __u16, __be16;
typedef u32 __u32, __be32, __wsum;
typedef u64 __u64;
typedef s32 __s32;
typedef s64 __s64;

#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

enum { MAP_HASH = 1, MAP_ARRAY, MAP_PERCPU_ARRAY = 6 };
enum { MAP_RINGBUF = 27, MAP_TASK_STORAGE = 29 };
enum { NO_PREALLOC = 1, CREATE_STORAGE = 1, ONLY_IF_NEW = 1, NO_WAKEUP = 1 };
enum { EINTR = 4, ERESTARTSYS = 512, ERESTART_RESTARTBLOCK = 516, MAX_ERRNO = 4095 };
enum { SIGKILL = 9, AT_FDCWD = -100, PF_KTHREAD = 0x200000, PATH_MAX = 4096 };
enum { X86_TS_COMPAT = 2, ARM64_TIF_32BIT = 1 << 22, MAX_PID_NS_LEVEL = 32 };
enum { PIPEFS_MAGIC = 0x50495045, SOCKFS_MAGIC = 0x534f434b, ANON_INODE_FS_MAGIC = 0x09041934 };
enum { NSFS_MAGIC = 0x6e736673 };

#define MAP(name, kind, entries, flags, key_type, value_type) \
	struct {                                              \
		__uint(type, kind);                           \
		__uint(max_entries, entries);                 \
		__uint(map_flags, flags);                     \
		__uint(key_size, sizeof(key_type));           \
		__uint(value_size, sizeof(value_type));       \
	} name SEC(".maps")

/* Makes the compiler check the very register that it goes on to use. */
#define clamp(value, most)                 \
	({                                 \
		u64 clamped = (value);     \
		asm volatile("" : "+r"(clamped)); \
		if (clamped > (most))      \
			clamped = (most);  \
		asm volatile("" : "+r"(clamped)); \
		clamped;                   \
	})

struct raw_context {
	u64 args[3];
};

struct task_iteration {
	struct {
		void *seq;
	} *meta;
	struct task_struct *task;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct pt_regs___x86 {
	unsigned long ax, bx, cx, dx, si, di, bp, r8, r9, r10, orig_ax, sp;
};
struct pt_regs___arm64 {
	u64 regs[31], sp, orig_x0;
	s32 syscallno;
};
struct thread_info {
	unsigned long flags;
	u32 status;
};
struct proc_ns_operations {
	const char *name;
};
struct ns_common {
	const struct proc_ns_operations *ops;
	u32 inum;
};
struct pid_namespace {
	struct ns_common ns;
};
struct upid {
	int nr;
	struct pid_namespace *ns;
};
struct pid {
	u32 level;
	struct upid numbers[1];
};
struct file_system_type {
	const char *name;
};
struct super_block {
	unsigned long s_magic;
	struct file_system_type *s_type;
};
struct inode {
	unsigned long i_ino;
	void *i_private;
};
struct qstr {
	u32 len;
	const u8 *name;
};
struct hlist_bl_node {
	struct hlist_bl_node **pprev;
};
struct dentry_operations {
	char *(*d_dname)(void);
};
struct dentry {
	struct hlist_bl_node d_hash;
	struct dentry *d_parent;
	struct qstr d_name;
	struct inode *d_inode;
	const struct dentry_operations *d_op;
	struct super_block *d_sb;
};
struct vfsmount {
	struct dentry *mnt_root;
};
struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
};
struct path {
	struct vfsmount *mnt;
	struct dentry *dentry;
};
struct file {
	struct path f_path;
};
struct fdtable {
	u32 max_fds;
	struct file **fd;
};
struct files_struct {
	struct fdtable *fdt;
};
struct fs_struct {
	struct path root, pwd;
};
typedef struct {
	unsigned long sig[1];
} sigset_t;
struct sigpending {
	sigset_t signal;
};
struct task_struct {
	struct thread_info thread_info;
	u32 flags;
	int pid, exit_code;
	char comm[COMM_SIZE];
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct fs_struct *fs;
	struct files_struct *files;
	struct sigpending pending;
};
struct linux_binprm {
	unsigned long p, exec;
	const char *filename, *interp, *fdpath;
};

#pragma clang attribute pop
