// The arithmetic. Each function does one row of pixels, for one panel of channels.
#pragma once

#include "block.h"

// A row is done a tile at a time. This is the most pixels whose sums the registers hold at once.
enum { TILE = LANES == 8 ? 6 : 8 };

// What a depthwise convolution reads: one pixel's panel of channels. In int8 they count steps from the zero point.
typedef Vector Cell[PANEL];

// What a convolution reads for a row of its output. int8 has INT8_OFFSET added, and 3 bytes more may be read.
typedef struct {
  // The top left of the first window.
  const char *at;
  // Bytes from one window to the next, and from one row of a window to the next.
  size_t step, line;
  // Weights that will be wanted soon, of which a quarter of a panel is fetched meanwhile. It need not be valid memory.
  uintptr_t soon;
} Windows;

void expand_row(const Block *block, int panel, Windows from, int count, Cell *to);
// For a block that has no expanding layer. `from` is a row of its input.
void widen_row(const Block *block, int panel, const char *from, int count, Cell *to);
// `from` has a row for each row of the kernel, padded. It works in whole tiles, so it may read past the end of those
// rows, and write nonsense past the end of its own.
void depthwise_row(const Block *block, int panel, Cell *const *from, int count, char *to);
// `residual` is the same row of the block's input.
void project_row(const Block *block, int panel, Windows from, int count, const char *residual, char *to);
