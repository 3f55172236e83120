/* A call's ABI, number and arguments, from the registers that the kernel saved. */
#pragma once

#include "state.h"

#define NO_CALL (~0u)

static __always_inline u32 in_32_bit_call(struct task_struct *task)
{
	if (on_arm64)
		return !!(task->thread_info.flags & ARM64_TIF_32BIT);
	return !!(task->thread_info.status & X86_TS_COMPAT);
}

static __always_inline u32 slot_of(u32 number, u32 compat)
{
	return compat * ABI_SLOTS + (number < ABI_SLOTS ? number : ABI_SLOTS - 1);
}

static __always_inline void read_arguments(u64 *args, struct task_struct *task, u32 compat)
{
	struct pt_regs___arm64 *arm64 = (void *)bpf_task_pt_regs(task);
	struct pt_regs___x86 *x86 = (void *)arm64;

	/* The barriers stop the compiler from merging the loads into one with a variable offset. */
	if (on_arm64) {
		args[0] = arm64->orig_x0, args[1] = arm64->regs[1], args[2] = arm64->regs[2];
		args[3] = arm64->regs[3], args[4] = arm64->regs[4], args[5] = arm64->regs[5];
		asm volatile("/* arm64 */" ::: "memory");
	} else if (compat) {
		args[0] = (u32)x86->bx, args[1] = (u32)x86->cx, args[2] = (u32)x86->dx;
		args[3] = (u32)x86->si, args[4] = (u32)x86->di, args[5] = (u32)x86->bp;
		asm volatile("/* i386 */" ::: "memory");
	} else {
		args[0] = x86->di, args[1] = x86->si, args[2] = x86->dx;
		args[3] = x86->r10, args[4] = x86->r8, args[5] = x86->r9;
		asm volatile("/* x86-64 */" ::: "memory");
	}
}

static __always_inline u32 saved_number(struct task_struct *task)
{
	void *regs = (void *)bpf_task_pt_regs(task);
	u32 number;

	if (on_arm64) {
		number = ((struct pt_regs___arm64 *)regs)->syscallno;
		asm volatile("/* arm64 */" : "+r"(number));
	} else {
		number = ((struct pt_regs___x86 *)regs)->orig_ax;
		asm volatile("/* x86 */" : "+r"(number));
	}
	return number;
}

static __always_inline s64 saved_result(struct task_struct *task)
{
	void *regs = (void *)bpf_task_pt_regs(task);
	s64 result;

	if (on_arm64) {
		result = ((struct pt_regs___arm64 *)regs)->regs[0];
		asm volatile("/* arm64 */" : "+r"(result));
	} else {
		result = ((struct pt_regs___x86 *)regs)->ax;
		asm volatile("/* x86 */" : "+r"(result));
	}
	return result;
}
