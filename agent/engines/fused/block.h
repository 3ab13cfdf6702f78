// A block is a depthwise convolution with the layers around it, as MobileNets have them:
//
//   [expand: any convolution] -> depthwise -> project: a 1x1 convolution -> [add the block's input]
//
// or else one layer alone. What passes between its layers is several times the size of what goes in and out.
// LiteRT writes each of those whole and reads it back. Here they are made a few rows at a time, and stay in the cache.
//
// Values are float32 or int8, with channels last. In int8, every layer rounds as LiteRT's does on x86.
#pragma once

#include <stdbool.h>

#include "../compiled/vectors.h"
#include "pool.h"

// A layer's output channels are worked on a panel at a time, of this many vectors.
enum { PANEL = 2 };
// No layer gives fewer, with any width of register. So a last vector can overlap the one before, and none is part full.
enum { FEWEST_CHANNELS = 16 };

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
// Their products are of unsigned inputs, so those are stored with 128 added.
enum { TAKES_INT8 = true, INT8_OFFSET = 128 };
#elif defined(__ARM_FEATURE_DOTPROD)
enum { TAKES_INT8 = true, INT8_OFFSET = 0 };
#else
enum { TAKES_INT8 = false, INT8_OFFSET = 0 };
#endif

typedef struct {
  int channels_in, channels_out;
  // Each is the same both ways.
  int taps, stride;
  bool is_padded;
  // Outputs are clamped to these. In int8 they count steps from the zero point.
  float least, most;
  // The zero points, in int8.
  int zero_in, zero_out;
  // Made by `pack_*`, a panel after another. `scales` turn int8's sums into steps of the output.
  Vector *weights, *bias, *scales;
} Layer;

// Adds the block's input to its output.
typedef struct {
  float least, most;
  // In int8, the sum in steps is (offset + input * factors[0] + output * factors[1]) >> shift.
  int32_t factors[2], offset, shift, zero;
} Residual;

typedef struct {
  bool is_int8, has_expand, has_depthwise, has_residual;
  Layer expand, depthwise, project;
  Residual residual;
} Block;

// A layer's constants as LiteRT has them: float32, or else int8 weights with int32 bias.
typedef struct {
  // [out][taps][taps][in], or [taps][taps][channel] if it is depthwise.
  const void *weights, *bias;
  // In int8. The weights have one scale, or one for each output.
  float scale_in, scale_out;
  const float *scales;
  int scale_count;
} Constants;

typedef struct {
  int height, width;
} Sides;

// pack.c. False if memory is short. The block must be closed either way.
bool pack_convolution(Layer *layer, const Constants *constants, bool is_int8);
bool pack_depthwise(Layer *layer, const Constants *constants, bool is_int8);
void block_close(Block *block);

// schedule.c. A side is below 1 if the picture is too small.
Sides block_sides(const Block *block, Sides in);
// False if memory is short. An answer depends neither on the other pictures nor on the number of threads.
bool block_run(const Block *block, const void *input, void *output, int pictures, Sides in, Pool *pool);

INLINE int value_bytes(bool is_int8) { return is_int8 ? 1 : sizeof(float); }
INLINE int divide_up(int count, int size) { return (count + size - 1) / size; }
INLINE int panels_of(const Layer *layer) { return divide_up(layer->channels_out, PANEL * LANES); }

INLINE int channels_into(const Block *block) {
  if (block->has_expand) return block->expand.channels_in;
  return block->project.channels_in;
}

// The first output channel of a vector.
INLINE int channel_of(const Layer *layer, int vector) {
  int last = layer->channels_out - LANES;
  return vector * LANES < last ? vector * LANES : last;
}

// A convolution takes its input four bytes at a time. This is how many such words lie under one row of its kernel.
INLINE int words_of(const Layer *layer, bool is_int8) {
  return divide_up(layer->taps * layer->channels_in * value_bytes(is_int8), 4);
}
