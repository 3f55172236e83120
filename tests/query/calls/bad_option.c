// Two calls of setsockopt, of which the second has a length that is too short.
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

int main(int count, char **words)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
	int level = count > 1 ? IPPROTO_TCP : SOL_SOCKET, name = count > 1 ? TCP_NODELAY : SO_REUSEADDR;

	if (setsockopt(fd, level, name, &on, sizeof on))
		return 1;
	return setsockopt(fd, level, name, &on, 1) == 0 || errno != EINVAL;
}
