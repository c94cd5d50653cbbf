/* The least that runs a C program on an emulated Cortex-M. On a real chip, use your vendor's start-up code. */
#include <stdint.h>

#include "board.h"

enum { WRITE_TEXT = 0x04, EXIT = 0x18, FINISHED = 0x20026, FAILED = 0x20023 };

extern uint32_t data_image[], data_start[], data_end[], bss_end[], stack_top[];
int main(void);

/* Semihosting: QEMU, like a debugger, serves this breakpoint. */
static void ask_host(uint32_t request, uintptr_t argument) {
  register uint32_t r0 __asm__("r0") = request;
  register uintptr_t r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void board_write(const char *text) { ask_host(WRITE_TEXT, (uintptr_t)text); }

static void on_fault(void) {
  board_write("fault\n");
  ask_host(EXIT, FAILED);
}

void on_reset(void) {
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
  /* The FPU, and Helium with it, is off until CPACR grants access. */
  *(volatile uint32_t *)0xE000ED88 = 0x00F00000;
  __asm__ volatile("dsb\n\tisb" ::: "memory");
#endif
  const uint32_t *initial = data_image;
  for (uint32_t *word = data_start; word < bss_end; word++) *word = word < data_end ? *initial++ : 0;
  ask_host(EXIT, main() == 0 ? FINISHED : FAILED);
}

/* The other faults are not enabled, so they all arrive as a hard fault. */
__attribute__((section(".vectors"), used)) static const struct {
  uint32_t *stack;
  void (*reset)(void), (*non_maskable_interrupt)(void), (*hard_fault)(void);
} vectors = {stack_top, on_reset, on_fault, on_fault};
