/* USDT probes whose first argument takes many forms. Then come its value, and the line. */
#include <string.h>
#include <sys/sdt.h>

struct record { char tag; short small; int middle; long large; double ratio; };

int counter = -1234;
long table[4] = {10, 20, -30, 40};
short shorts[4] = {1, -2, 3, -4};
struct record record = {1, -2, 3, 1L << 40, 0.5}, records[3] = {[2] = {5, 6, -7, 8, 9}};
static volatile unsigned char private = 200;
long far[1 << 16] = {[1 << 15] = 6};
__thread int own = -77;
__thread long owns[3] = {7, 8, 9};

/* Hides a value from the compiler, so that it keeps the first argument where it lies. */
__attribute__((noinline)) static long hidden(long value)
{
	__asm__ volatile("" : "+r"(value) : : "memory");
	return value;
}

static long bits(double number)
{
	long value;

	memcpy(&value, &number, sizeof(value));
	return value;
}

#define CASE(name, argument, value)                                                         \
	__attribute__((noinline)) void name(long *p, long i, int j, struct record *r, double d) \
	{                                                                                       \
		long known = hidden(value);                                                         \
		STAP_PROBE3(forms, mark, argument, known, __LINE__);                                \
	}                                                                                       \
	__attribute__((constructor)) static void call_##name(void)                              \
	{                                                                                       \
		void (*volatile call)(long *, long, int, struct record *, double) = name;           \
		call(table, 2, 1, records, -2.5);                                                   \
	}

CASE(constant, -5, -5)
CASE(wide_constant, 0xfedcba9876543210UL, 0xfedcba9876543210UL)
CASE(in_register, j, 1)
CASE(pointed_to, p[1], 20)
CASE(indexed, p[i], -30)
CASE(indexed_by_int, p[j], 20)
CASE(indexed_and_offset, p[i + 1], 40)
CASE(indexed_bytes, ((char *)p)[i * 4], 20)
CASE(member, r[i].middle, -7)
CASE(global, counter, -1234)
CASE(global_member, record.large, 1L << 40)
CASE(global_element, table[3], 40)
CASE(global_indexed, shorts[i + 1], -4)
CASE(file_static, private, 200)
CASE(address, &counter, (long)&counter)
CASE(address_and_offset, &table[1], (long)&table[1])
CASE(untouched_page, far[1 << 15], 6)
CASE(thread_local, own, -77)
CASE(thread_local_element, owns[2], 9)
CASE(thread_local_indexed, owns[i], 9)
CASE(real, d, bits(-2.5))
CASE(real_in_memory, record.ratio, bits(0.5))
CASE(real_constant, 1.5, bits(1.5))
CASE(narrow_real, (float)d, 0xc0200000)

/* Compilers seldom choose these, so the notes are spelt out. */
#ifdef BY_HAND
#define NOTE(setup, argument, value)                                              \
	__asm__ volatile(setup "\n" STAP_PROBE_ASM(forms, mark, argument -8@$ value -4@$ __LINE__) \
			 : : : "rax", "rbx")
__attribute__((constructor)) static void by_hand(void)
{
	NOTE("mov $0x8142, %%eax", -1@%%ah, -127);
	NOTE("mov $0x8142, %%ebx", 1@%%bh, 129);
	NOTE("lea table+16(%%rip), %%rax", 3@(%%rax), 0xffffe2);
	NOTE("lea table+16(%%rip), %%rax; mov $-1, %%rbx", 8@-0x8(%%rax,%%rbx,8), 10);
	NOTE("mov %%fs:0, %%rax", -4@own@tpoff(%%rax), -77);
	NOTE("lea _GLOBAL_OFFSET_TABLE_(%%rip), %%rax", -4@counter@GOTOFF(%%rax), -1234);
	NOTE("", 8f@%%xmm0, 0);
	NOTE("", -16@%%rax, 0);
	NOTE("", 8@%%gs:8, 0);
	NOTE("xor %%eax, %%eax", 8@(%%rax), 0);
}
#endif

int main(void) { return 0; }
