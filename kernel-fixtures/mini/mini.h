/* A miniature kernel, never run. It borrows Linux's names, and on purpose not its layouts, so that
 * a relocation or a fetch against it comes out right only if it was really looked up. */
#pragma once

#define noinline __attribute__((noipa))

typedef unsigned int fmode_t;
typedef long long loff_t;
typedef int pid_t;

struct pt_regs;

struct inode {
	unsigned short i_mode;
	unsigned long i_ino;
	loff_t i_size;
};

struct file {
	loff_t f_pos;
	struct inode *f_inode;
	unsigned int f_flags;
	fmode_t f_mode;
};

struct open_how {
	unsigned long long resolve, flags, mode;
};

struct task_struct {
	char comm[16];
	struct task_struct *real_parent;
	pid_t tgid, pid;
	int nice : 6;
	unsigned int in_execve : 1;
};

enum pid_type { PIDTYPE_SID = 1, PIDTYPE_PGID, PIDTYPE_TGID, PIDTYPE_PID };

extern volatile unsigned long jiffies;

void audit(long value);
