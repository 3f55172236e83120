ENTRY(_text)

SECTIONS
{
	. = KERNEL_BASE;
	.text : { _text = .; _stext = .; . += 64; *(.text .text.*) _etext = .; }
	.notes : { *(.note.gnu.build-id) }
	. = ALIGN(4096);
	.data : { *(.rodata*) *(.data*) *(.bss*) }
}
