# One function with one variable, whose location is 96 DW_OP_nop for the fuzzer to overwrite.
	.text
	.globl _start
	.type _start, %function
_start:
	.cfi_startproc
	nop
	ret
	.cfi_endproc
.Lend:
	.size _start, .Lend - _start

	.section .debug_abbrev
	.byte 1, 0x11, 1, 0x13, 0x0b, 0x11, 0x01, 0x12, 0x01, 0, 0		# unit
	.byte 2, 0x24, 0, 0x03, 0x08, 0x0b, 0x0b, 0x3e, 0x0b, 0, 0		# base type
	.byte 3, 0x2e, 1, 0x03, 0x08, 0x11, 0x01, 0x12, 0x01, 0x40, 0x18, 0, 0	# function
	.byte 4, 0x34, 0, 0x03, 0x08, 0x49, 0x13, 0x02, 0x18, 0, 0		# variable
	.byte 0

	.section .debug_info
.Lunit:
	.long .Lunit_end - .Lunit - 4
	.short 4
	.long 0
	.byte 8
	.byte 1, 12
	.quad _start, .Lend
.Llong:					# at offset 29
	.byte 2
	.asciz "long"
	.byte 8, 5
	.byte 3
	.asciz "_start"
	.quad _start, .Lend
	.byte 1, 0x9c
	.byte 4
	.asciz "value"
	.long .Llong - .Lunit
	.byte 96
	.fill 96, 1, 0x96
	.byte 0, 0
.Lunit_end:
