# A seed: most directives, and each class of instruction.
	.set WIDTH, (1 << 3) + 2 * -1
	.map ring, ringbuf, max_entries=4096
	.section "socket", "ax", @progbits
	.globl entry
	.type entry, @function
entry:
	r1 = greeting ll
	r2 = *(u8 *)(r1 + 1)
	w2 s>>= 1
	r2 = be16 r2
	r3 = (s8)r2
	*(u64 *)(r10 - 8) = r3
	r3 = atomic_fetch_add((u64 *)(r10 - 8), r3)
	r1 = ring ll
	r2 = r10; r2 += -8
	r3 = WIDTH
	r4 = 0
	call bpf_ringbuf_output
	call helper
	if w0 s> 0x7f goto +1
	gotol .Lout
.Lout:
	exit
	.size entry, . - entry

	.text
helper:
	r0 = 7
	r0 %= 4 /* a comment */
	exit

	.section .rodata
greeting:
	.asciz "hi\n\x41\101", "there"
	.p2align 3
	.quad helper, .Lout - entry
	.zero 3, 1
	.uleb128 300
	.comm spare, 8, 8
	.section license
	.string "GPL"
