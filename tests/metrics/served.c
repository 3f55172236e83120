/* A server that is told what to do. Each line of its input, or its one argument, is
   "CALLS SIZE PATH". It answers with the number of calls that it has made in all. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum method { GET, PUT };

struct request {
#ifdef VERSION
    long padding[VERSION]; /* so that each version needs resolving anew */
#endif
    enum method method;
    long size;
    const char *path;
};

static long calls;

__attribute__((noipa)) long handle(struct request *r)
{
    if (!strcmp(r->path, "/slow"))
        usleep(r->size);
    calls++;
    return r->size;
}

__attribute__((noipa)) void finish(long count)
{
    printf("%ld\n", count);
    fflush(stdout);
}

static void serve(char *line)
{
    long times, size;
    int at;
    if (sscanf(line, "%ld %ld %n", &times, &size, &at) < 2)
        return;
    line[strcspn(line, "\n")] = 0;
    struct request r = {.method = size > 1000 ? PUT : GET, .size = size, .path = line + at};
    while (times--)
        handle(&r);
    finish(calls);
}

int main(int argc, char **argv)
{
    char line[1024];
    if (argc > 1)
        serve(argv[1]);
    else
        while (fgets(line, sizeof line, stdin))
            serve(line);
}
