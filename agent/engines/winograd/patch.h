// The unit of work, and the two ways to do it.
#pragma once

#include "../compiled/vectors.h"
#include "convolve.h"

// How many groups of sums the registers hold at once.
enum { HELD = LANES == 16 ? 12 : 6 };

// A window's side, for 3 taps and for 5.
enum { PATCH = 4, NARROW = 6, WIDE = 8, PARTS = GROUP / LANES };
// Room for a window's points. One is spare, since patches that lay 4096 bytes apart would contend for the cache.
enum { POINTS = WIDE * WIDE + 1 };
// Patches that go through Winograd's steps together, so that what passes between the steps stays in the cache.
enum { BLOCK = 24 };

// 4x4 pixels of output, and the 6x6 or 8x8 of input that they come from.
typedef struct {
  // The channels of each pixel. Those outside the picture are the layer's `zeros`.
  const float *window[WIDE][WIDE];
  float *output;
  // Floats from one row of output to the next.
  size_t line;
  // Less than PATCH at the far edges.
  int rows, columns;
} Patch;

INLINE int window_side(const Convolution *layer) { return PATCH + layer->taps - 1; }

// Each `open` takes weights as [out][taps][taps][in], and is false if memory is short.
bool winograd_open(Convolution *layer, const float *weights);
void winograd_block(const Convolution *layer, const Patch *patches, int count, float *scratch);

bool plain_open(Convolution *layer, const float *weights);
void plain_patch(const Convolution *layer, const Patch *patch);

bool contrast_open(Convolution *layer, const float *weights);
bool is_even(const Convolution *layer, const Patch *patch);
