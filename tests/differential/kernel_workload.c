// Makes system calls with many different arguments, under a name that both tracers filter on.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

int main(void)
{
	char buffer[300] = "some text";
	struct iovec parts[] = {{buffer, 3}, {buffer + 10, 77}};
	struct stat status;
	int ends[2];

	prctl(PR_SET_NAME, "judged");
	mkdir("/tmp/judged", 0750);
	int fd = open("/tmp/judged/../judged/a", O_RDWR | O_CREAT, 0640);
	int other = open("/tmp/judged/b", O_RDWR | O_CREAT | O_TRUNC, 0600);
	write(fd, buffer, 200);
	pwrite(fd, buffer, 17, 5000);
	writev(fd, parts, 2);
	lseek(fd, -7, SEEK_END);
	lseek(fd, -99999, SEEK_CUR);
	lseek(fd, 3, SEEK_SET);
	read(fd, buffer, 41);
	preadv(fd, parts, 2, 9);
	sendfile(other, fd, 0, 50);
	copy_file_range(fd, 0, other, 0, 30, 0);
	pipe(ends);
	write(ends[1], buffer, 12);
	read(ends[0], buffer, 100);
	munmap(mmap(0, 8192, PROT_READ, MAP_PRIVATE, fd, 0), 8192);
	symlink("a", "/tmp/judged/link");
	stat("/tmp/judged/link", &status);
	rename("/tmp/judged/link", "/tmp/judged/b");
	close(fd);
	unlink("/tmp/judged/a");
	unlink("/tmp/judged/b");
	rmdir("/tmp/judged");
	prctl(PR_SET_NAME, "finished");
	return 0;
}
