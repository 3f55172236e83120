/* Does a little of everything that the examples look for.   workload [GETPPIDS] */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	static char block[1023], null_path[] = "/dev/null";
	int null = open(null_path, O_WRONLY);

	open("/no/file", O_RDONLY);
	write(null, block, 1);
	write(null, block, 512);
	write(null, block, 1023);
	for (int i = argc > 1 ? atoi(argv[1]) : 0; i > 0; i--)
		getppid();
	return 0;
}
