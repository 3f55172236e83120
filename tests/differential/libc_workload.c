// Takes glibc through many of its parts, the same way on every run.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fnmatch.h>
#include <getopt.h>
#include <regex.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Hits before this call belong to the start-up, which a debugger does not see.
__attribute__((noinline)) void begin(void) { asm volatile(""); }

static int by_value(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

static void allocate(void)
{
	void *blocks[40];
	for (int i = 0; i < 40; i++)
		blocks[i] = i % 3 ? malloc(24 + 97 * i) : calloc(i + 1, 40);
	for (int i = 0; i < 40; i += 2)
		free(blocks[i]);
	for (int i = 1; i < 40; i += 2)
		blocks[i] = realloc(blocks[i], 3000 - 61 * i);
	free(aligned_alloc(256, 1024));
}

static void format(FILE *out)
{
	int number;
	char word[16];
	fprintf(out, "%-8d|%#llx|%5.3s|%c|%+ld\n", -42, 0xfeedfacecafeULL, "abcdef", 'q', 1L << 40);
	fprintf(out, "%f %.12e %g\n", strtod("-1234.5678e-3", 0), strtod("0x1.8p9", 0), 1e-7);
	sscanf("-77 seven", "%d %15s", &number, word);
	fprintf(out, "%d %s %ld %lu\n", number, word, strtol(" -0x7fz", 0, 0), strtoul("777", 0, 8));
}

static void search(FILE *out)
{
	static int numbers[] = {9, -4, 7, 100, -250, 3, 3, 58, 0, 12, -1};
	void *tree = 0;
	regex_t pattern;
	regmatch_t groups[3];
	for (int i = 0; i < 11; i++)
		tsearch(&numbers[i], &tree, by_value);
	tdelete(&numbers[2], &tree, by_value);
	qsort(numbers, 11, sizeof *numbers, by_value);
	regcomp(&pattern, "^([a-f]+|x{2,3})-([0-9]*)\\.c$", REG_EXTENDED);
	fprintf(out, "%d\n", regexec(&pattern, "face-2024.c", 3, groups, 0));
	regfree(&pattern);
	fprintf(out, "%d\n", fnmatch("*[a-m]?/b*.c", "xyzab/bar.c", FNM_PATHNAME));
}

static void convert(FILE *out)
{
	char text[80], *arguments[] = {"x", "file", "-ab", "3", "--long=4", 0};
	struct option options[] = {{"long", required_argument, 0, 'l'}, {}};
	struct in6_addr address;
	struct tm when = {};
	setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3", 1);
	strptime("1969-07-20 20:17:40", "%Y-%m-%d %H:%M:%S", &when);
	fprintf(out, "%ld\n", mktime(&when));
	strftime(text, sizeof text, "%a %e %b %Y %j %U %z", &when);
	fputs(text, out);
	inet_pton(AF_INET6, "2001:db8::ff00:42:8329", &address);
	fputs(inet_ntop(AF_INET6, &address, text, sizeof text), out);
	while (getopt_long(5, arguments, "ab:", options, 0) != -1)
		continue;
	srandom(7);
	fprintf(out, "%ld\n", random());
}

int main(void)
{
	char *text;
	size_t size;
	begin();
	FILE *out = open_memstream(&text, &size);
	allocate();
	format(out);
	search(out);
	convert(out);
	return fclose(out);
}
