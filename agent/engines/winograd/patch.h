// The unit of work, and the two ways to do it.
#pragma once

#include <stddef.h>
#include <stdlib.h>

#include "convolve.h"

// Floats in a register, and how many groups of sums the registers hold at once.
#if defined(__AVX512F__)
enum { LANES = 16, HELD = 12 };
#elif defined(__AVX2__)
enum { LANES = 8, HELD = 6 };
#else
enum { LANES = 4, HELD = 6 };
#endif

// A window's side, for 3 taps and for 5.
enum { PATCH = 4, NARROW = 6, WIDE = 8, PARTS = GROUP / LANES };
// Room for a window's points. One is spare, since patches that lay 4096 bytes apart would contend for the cache.
enum { POINTS = WIDE * WIDE + 1 };
// Patches that go through Winograd's steps together, so that what passes between the steps stays in the cache.
enum { BLOCK = 24 };

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));
typedef int Mask __attribute__((vector_size(LANES * sizeof(int))));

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
INLINE Vector load(const float *from) { return *(const Vector *)from; }
INLINE void store(float *to, Vector value) { *(Vector *)to = value; }
INLINE Vector splat(float value) { return value - (Vector){0}; }
INLINE Vector choose(Mask mask, Vector yes, Vector no) { return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no)); }
#ifdef _WIN32
INLINE float *allocate(size_t floats) { return _aligned_malloc(floats * sizeof(float), 64); }
INLINE void release(float *allocated) { _aligned_free(allocated); }
#else
INLINE float *allocate(size_t floats) { return aligned_alloc(64, floats * sizeof(float)); }
INLINE void release(float *allocated) { free(allocated); }
#endif

// NaN stays NaN, as in TensorFlow.
INLINE Vector clamp(Vector value, Vector least, Vector most) {
  value = choose(value < least, least, value);
  return choose(value > most, most, value);
}

// Each `open` takes weights as [out][taps][taps][in], and is false if memory is short.
bool winograd_open(Convolution *layer, const float *weights);
void winograd_block(const Convolution *layer, const Patch *patches, int count, float *scratch);

bool plain_open(Convolution *layer, const float *weights);
void plain_patch(const Convolution *layer, const Patch *patch);

bool contrast_open(Convolution *layer, const float *weights);
bool is_even(const Convolution *layer, const Patch *patch);
