/* Checks the compiled model, and then names the largest of its outputs for one input. */
#include <string.h>

#include "board.h"
#include "model.h"

static _Alignas(MODEL_ARENA_ALIGNMENT) unsigned char arena[MODEL_ARENA_BYTES];

static void write_number(unsigned number) {
  if (number >= 10) write_number(number / 10);
  board_write((char[]){(char)('0' + number % 10), 0});
}

int main(void) {
  if (model_self_test(arena) != 0) {
    board_write("self-test failed\n");
    return 1;
  }
  board_write("self-test passed\n");

  model_reset(arena);
  memset(model_input(arena, 0), 0, MODEL_INPUT_0_BYTES); /* Your sensor's data goes here. */
  if (model_run(arena) != 0) return 1;

  const MODEL_OUTPUT_0_TYPE *scores = model_output(arena, 0);
  unsigned best = 0;
  for (unsigned at = 1; at < MODEL_OUTPUT_0_ELEMENTS; at++) {
    if (scores[at] > scores[best]) best = at;
  }
  board_write("class ");
  write_number(best);
  board_write("\n");
  return 0;
}
