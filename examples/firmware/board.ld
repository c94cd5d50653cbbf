/* FLASH and RAM are the addresses of the board's memories, given with --defsym. */
ENTRY(on_reset)

SECTIONS {
  .text FLASH : { KEEP(*(.vectors)) *(.text .text.*) *(.rodata .rodata.*) }
  .ARM.exidx : { *(.ARM.exidx .ARM.exidx.*) }
  data_image = ALIGN(4);

  /* The stack comes first, so that an overflow faults and overwrites nothing. */
  .stack RAM (NOLOAD) : { . += 4096; stack_top = .; }
  .data : AT(data_image) { data_start = .; *(.data .data.*) . = ALIGN(4); data_end = .; }
  .bss (NOLOAD) : { *(.bss .bss.*) . = ALIGN(4); bss_end = .; }
}
