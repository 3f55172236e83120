// Seeks to each offset from -20 to 59; those that 4 divides are on a file open only for reading.
#include <fcntl.h>
#include <unistd.h>

int main(void)
{
	int readable = open("/dev/null", O_RDONLY), writable = open("/dev/null", O_RDWR);
	for (long offset = -20; offset < 60; offset++)
		lseek(offset % 4 ? writable : readable, offset, SEEK_SET);
	return 0;
}
