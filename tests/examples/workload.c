/* Does a little of everything that the examples look for.   workload [GETPPIDS [PORT]] */
#include <arpa/inet.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

void nap(void)
{
	usleep(1000);
}

int main(int argc, char **argv)
{
	static char block[1023], null_path[] = "/dev/null";
	int null = open(null_path, O_WRONLY);

	open("/no/file", O_RDONLY);
	write(null, block, 1);
	write(null, block, 512);
	write(null, block, 1023);
	kill(getpid(), SIGCONT);
	nap();
	nap();
	free(malloc(1234));
	if (!malloc(4321))
		return 1;
	for (int i = argc > 1 ? atoi(argv[1]) : 0; i > 0; i--)
		getppid();
	if (argc > 2) {
		struct sockaddr_in to = { AF_INET, htons(atoi(argv[2])), { htonl(INADDR_LOOPBACK) } };

		return connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&to, sizeof(to));
	}
	return 0;
}
