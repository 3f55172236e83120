#include "mini.h"

/* sched.c has another function of this name. */
static noinline void cleanup(struct file *file)
{
	file->f_pos = 0;
}

/* Inlined into vfs_read and vfs_write. */
static inline __attribute__((always_inline)) void advance(struct file *file, long count)
{
	audit(count);
	file->f_pos += count;
}

noinline loff_t null_lseek(struct file *file, loff_t offset, int orig)
{
	audit(offset + orig);
	cleanup(file);
	return file->f_inode->i_size;
}

noinline long vfs_read(struct file *file, char *buf, unsigned long count)
{
	*buf = 0;
	advance(file, count);
	return count;
}

noinline long vfs_write(struct file *file, const char *buf, unsigned long count)
{
	advance(file, count + *buf);
	return count;
}

noinline long do_sys_openat2(int dfd, const char *filename, struct open_how *how)
{
	long fd = dfd + *filename;

	audit(how->flags);
	return fd;
}
