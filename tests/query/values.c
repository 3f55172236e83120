/* Values that need a format. It prints its own listening ports, for the tests to compare. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROBED __attribute__((noipa))

struct packet { char tag[4], one[1], secret[8]; };
struct tail { int size; char data[1]; };
struct edge { char name[4]; };
enum access { READ = 1, WRITE = 2, EXECUTE = 8 };
enum method { GET, PUT, DELETE };
struct handlers { void (*first)(void), (*rest[2])(void); };
struct peer { struct in_addr v4; struct in6_addr v6; unsigned raw; unsigned short port; };

PROBED void take(const char *buffer, long length) {}
PROBED void fixed(struct packet *packet, struct tail *tail, struct edge *edge) {}
PROBED void reach(struct sockaddr *to, int size) {}
PROBED void meet(struct peer *peer, struct in6_addr *v6, void *any) {}
PROBED void fail(int error, long result) {}
PROBED void allow(enum access access, enum method method, int flags, int number) {}
PROBED void call(void (*handler)(void), struct handlers *all, void *any) {}
PROBED void on_read(void) {}
PROBED void on_write(void) {}

PROBED long fill(char *buffer, long length)
{
    memcpy(buffer, "new", 3);
    return length > 3 ? 3 : -EAGAIN;
}

static void buffers(void)
{
    long size = getpagesize();
    char *end = (char *)mmap(0, 2 * size, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + size;
    mprotect(end, size, PROT_NONE); /* a hole could be taken for the uprobes' own page */
    memset(end - size, 'x', size);
    memcpy(end - 4, "edge", 4);
    take("hello, secret", 5);
    take("a\0b\xff", 4);
    take(NULL, 0);
    take(end - 4, 4);
    take(end - 4, 5);
    take("negative", -1);
    take(end - size, 1L << 40);
    union { struct tail tail; char room[16]; } longer = {};
    strcpy(longer.room + offsetof(struct tail, data), "longer");
    fixed(&(struct packet){"abcd", "e", "secret"}, &longer.tail, (struct edge *)(end - 4));
    char room[] = "old text";
    fill(room, 6);
    fill(room, 2);
}

static void addresses(void)
{
    struct sockaddr_in v4 = {AF_INET, htons(8080), {inet_addr("192.0.2.7")}};
    struct sockaddr_in6 v6 = {AF_INET6, htons(443)};
    struct sockaddr_un path = {AF_UNIX, "/run/app.sock"}, abstract = {AF_UNIX, "\0appsecret"};
    inet_pton(AF_INET6, "2001:db8::1:2", &v6.sin6_addr);
    reach((void *)&v4, sizeof v4);
    reach((void *)&v6, sizeof v6);
    reach((void *)&path, sizeof path);
    reach((void *)&abstract, 6);
    reach(&(struct sockaddr){AF_NETLINK}, 12);
    reach(NULL, 0);
    meet(&(struct peer){v4.sin_addr, v6.sin6_addr, inet_addr("10.1.2.3"), htons(53)},
         &v6.sin6_addr, &v6.sin6_addr);
}

static void connections(void)
{
    struct sockaddr_in v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {AF_INET6, 0, 0, IN6ADDR_LOOPBACK_INIT};
    struct sockaddr *both[] = {(void *)&v4, (void *)&v6};
    for (int n = 0; n < 2; n++) {
        socklen_t size = n ? sizeof v6 : sizeof v4;
        int server = socket(both[n]->sa_family, SOCK_STREAM, 0);
        if (bind(server, both[n], size) || listen(server, 1) || getsockname(server, both[n], &size)
            || connect(socket(both[n]->sa_family, SOCK_STREAM, 0), both[n], size))
            exit(1);
    }
    fprintf(stderr, "ports %d %d\n", ntohs(v4.sin_port), ntohs(v6.sin6_port));
}

int main(int argc, char **argv)
{
    if (argc > 1 && !strcmp(argv[1], "connect"))
        return connections(), 0;
    buffers();
    addresses();
    fail(ENOENT, -EACCES);
    fail(-EAGAIN, 2);
    fail(0, -5000);
    allow(READ | EXECUTE, 3, O_WRONLY | O_CREAT | O_CLOEXEC, SIGKILL);
    allow(WRITE | 64, PUT, O_RDONLY | 0x40000000, 99);
    struct handlers all = {on_read, {on_write, NULL}};
    call(on_read, &all, (char *)on_write + 1);
    if (!fork())
        return call(on_write, &all, abort), 0;
    wait(NULL);
    if (argc > 1)
        execl(argv[0], argv[0], NULL);
}
