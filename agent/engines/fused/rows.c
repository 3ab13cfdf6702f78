// `is_int8`, `pixels`, `vectors`, `taps`, `stride` and `is_last` are constants wherever an inlined function takes them.
#include "rows.h"

#include <string.h>

// Pictures are mostly a power of two times 1, 5 or 7 wide, so these sizes of tile leave few pixels over. A smaller one
// would be no quicker, since each sum waits for its last step.
enum { ODD_TILE = TILE == 8 ? 7 : 5, SHORT_TILE = 5, SHORTEST_TILE = 4 };

// How long a row takes, in halves of a pixel's time. Starting a tile costs one.
INLINE int cost_in(int tile, int count) { return divide_up(count, tile) * (2 * tile + 1); }

// Only the shortest may be longer than the row.
INLINE int tile_for(int count) {
  const int longer[] = {SHORT_TILE, ODD_TILE, TILE};
  int best = SHORTEST_TILE;
  UNROLLED for (int i = 0; i < 3; i++) {
    if (longer[i] <= count && cost_in(longer[i], count) < cost_in(best, count)) best = longer[i];
  }
  return best;
}

typedef int8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

// int8 values.

// Adding this to a small number rounds it, to even on a tie, and leaves the integer in the lowest bits.
#define ROUNDER 0x1.8p23f
enum { ROUNDER_BITS = 0x4B400000 };

INLINE Vector rounded(Vector value) { return (value + ROUNDER) - ROUNDER; }
INLINE Integers to_integers(Vector value, int plus) { return (Integers)(value + ROUNDER) + (plus - ROUNDER_BITS); }
INLINE Vector to_reals(Integers value) { return __builtin_convertvector(value, Vector); }

INLINE Integers load_bytes(const char *from) {
  Integers value;
#if defined(__AVX2__)
  __asm__("vpmovsxbd %1, %0" : "=v"(value) : "m"(*(const Bytes *)from));
#else
  value = __builtin_convertvector(*(const Bytes *)from, Integers);
#endif
  return value;
}

INLINE void store_bytes(char *to, Integers value) { *(Bytes *)to = __builtin_convertvector(value, Bytes); }

// To each lane of `sum`, adds the four products of the bytes in that lane.
INLINE Vector add_dot(Vector sum, Vector inputs, Vector weights) {
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
#elif defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
#elif defined(__ARM_FEATURE_DOTPROD)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(inputs), "w"(weights));
#else
  (void)inputs, (void)weights;
#endif
  return sum;
}

INLINE bool uses_int8(const Block *block) { return TAKES_INT8 && block->is_int8; }

// A layer's last panel may need only one vector.
INLINE int vectors_in(const Layer *layer, int panel) {
  return layer->channels_out - panel * PANEL * LANES > LANES ? PANEL : 1;
}

// Convolutions.

// Four bytes in every lane.
INLINE Vector splat_word(const char *from) {
  int32_t word;
  memcpy(&word, from, sizeof word);
  return (Vector)(word - (Integers){0});
}

// Where `count` is less than `pixels`, the last is done over again.
INLINE void multiply(bool is_int8, int pixels, int vectors, const Layer *layer, int panel, Windows from, int count,
                     Vector sums[TILE][PANEL]) {
  size_t words = words_of(layer, is_int8);
  const Vector *weights = layer->weights + panel * layer->taps * words * PANEL;
  const char *windows[TILE];
  UNROLLED for (int i = 0; i < pixels; i++) {
    windows[i] = from.at + (i < count ? i : count - 1) * from.step;
    UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = layer->bias[panel * PANEL + v];
  }
  for (int row = 0; row < layer->taps; row++) {
    size_t at = row * from.line, end = at + 4 * words;
    do {
      // Each word has a cell of weights, so this moves through a quarter as many bytes as `weights` does.
      __builtin_prefetch((const void *)(from.soon + at * (sizeof(Cell) / 16)), 0, 2);
      UNROLLED for (int i = 0; i < pixels; i++) {
        Vector word = splat_word(windows[i] + at);
        UNROLLED for (int v = 0; v < vectors; v++) {
          sums[i][v] = is_int8 ? add_dot(sums[i][v], word, weights[v]) : sums[i][v] + word * weights[v];
        }
      }
      weights += PANEL;
    } while ((at += 4) < end);
  }
}

INLINE void store_output(bool is_int8, const Block *block, Vector value, const char *residual, char *to) {
  const Residual *sum = &block->residual;
  if (!is_int8) {
    store(to, block->has_residual ? clamp(load(residual) + value, splat(sum->least), splat(sum->most)) : value);
  } else if (!block->has_residual) {
    store_bytes(to, to_integers(value, block->project.zero_out));
  } else {
    Integers steps = sum->offset + load_bytes(residual) * sum->factors[0] + to_integers(value, 0) * sum->factors[1];
    Vector limited = clamp(to_reals(steps >> sum->shift), splat(sum->least), splat(sum->most));
    store_bytes(to, to_integers(limited, sum->zero));
  }
}

// Where a row of a convolution goes: `cells` for the expanding layer, and the others for the last.
typedef struct {
  Cell *cells;
  const char *residual;
  char *output;
} Target;

INLINE void convolve_tile(bool is_int8, bool is_last, int pixels, int vectors, const Block *restrict block, int panel,
                          Windows from, int first, int count, Target to) {
  const Layer *layer = is_last ? &block->project : &block->expand;
  Vector sums[TILE][PANEL], least = splat(layer->least), most = splat(layer->most);
  from.at += first * from.step;
  multiply(is_int8, pixels, vectors, layer, panel, from, count, sums);
  Vector scales[PANEL];
  UNROLLED for (int v = 0; v < vectors; v++) scales[v] = layer->scales[panel * PANEL + v];
  UNROLLED for (int i = 0; i < pixels; i++) {
    if (i >= count) break;
    UNROLLED for (int v = 0; v < vectors; v++) {
      Vector value = clamp(is_int8 ? to_reals((Integers)sums[i][v]) * scales[v] : sums[i][v], least, most);
      if (is_last) {
        size_t place = (size_t)(first + i) * layer->channels_out + channel_of(layer, panel * PANEL + v);
        place *= value_bytes(is_int8);
        store_output(is_int8, block, value, to.residual + place, to.output + place);
      } else {
        to.cells[first + i][v] = is_int8 ? rounded(value) : value;
      }
    }
  }
}

INLINE void convolve_tiles_of(bool is_int8, bool is_last, int pixels, int vectors, const Block *block, int panel,
                              Windows from, int count, Target to) {
  for (int done = 0; done < count; done += pixels) {
    if (pixels == SHORTEST_TILE) {
      convolve_tile(is_int8, is_last, pixels, vectors, block, panel, from, done, count - done, to);
    } else {
      // The last overlaps the one before, so that every tile is full.
      int first = done + pixels <= count ? done : count - pixels;
      convolve_tile(is_int8, is_last, pixels, vectors, block, panel, from, first, pixels, to);
    }
  }
}

INLINE void convolve_tiles(bool is_int8, bool is_last, int vectors, const Block *block, int panel, Windows from,
                           int count, Target to) {
  int tile = tile_for(count);
  if (tile == TILE) return convolve_tiles_of(is_int8, is_last, TILE, vectors, block, panel, from, count, to);
  if (tile == ODD_TILE) return convolve_tiles_of(is_int8, is_last, ODD_TILE, vectors, block, panel, from, count, to);
  if (tile == SHORT_TILE) {
    return convolve_tiles_of(is_int8, is_last, SHORT_TILE, vectors, block, panel, from, count, to);
  }
  return convolve_tiles_of(is_int8, is_last, SHORTEST_TILE, vectors, block, panel, from, count, to);
}

INLINE void convolve_row(bool is_last, const Block *block, int panel, Windows from, int count, Target to) {
  bool is_full = vectors_in(is_last ? &block->project : &block->expand, panel) == PANEL;
  if (uses_int8(block)) {
    if (is_full) return convolve_tiles(true, is_last, PANEL, block, panel, from, count, to);
    return convolve_tiles(true, is_last, 1, block, panel, from, count, to);
  }
  if (is_full) return convolve_tiles(false, is_last, PANEL, block, panel, from, count, to);
  return convolve_tiles(false, is_last, 1, block, panel, from, count, to);
}

void expand_row(const Block *block, int panel, Windows from, int count, Cell *to) {
  convolve_row(false, block, panel, from, count, (Target){.cells = to});
}

void project_row(const Block *block, int panel, Windows from, int count, const char *residual, char *to) {
  convolve_row(true, block, panel, from, count, (Target){.residual = residual, .output = to});
}

// Depthwise convolutions.

void widen_row(const Block *restrict block, int panel, const char *from, int count, Cell *to) {
  const Layer *layer = &block->depthwise;
  size_t bytes = value_bytes(uses_int8(block));
  for (int x = 0; x < count; x++, from += layer->channels_in * bytes) {
    UNROLLED for (int v = 0; v < PANEL; v++) {
      const char *values = from + channel_of(layer, panel * PANEL + v) * bytes;
      to[x][v] = uses_int8(block) ? to_reals(load_bytes(values) - layer->zero_in) : load(values);
    }
  }
}

INLINE void depthwise_vector(bool is_int8, int pixels, int taps, int stride, const Layer *restrict layer,
                             int vector, Cell *const *from, int count, char *to) {
  Vector least = splat(layer->least), most = splat(layer->most), scale = layer->scales[vector];
  size_t pixel = (size_t)layer->channels_out * value_bytes(is_int8);
  to += channel_of(layer, vector) * value_bytes(is_int8);
  for (int first = 0; first < count; first += pixels) {
    const Vector *weights = layer->weights + vector * taps * taps;
    Vector sums[TILE];
    UNROLLED for (int i = 0; i < pixels; i++) sums[i] = layer->bias[vector];
    _Pragma("GCC unroll 3") for (int y = 0; y < taps; y++, weights += taps) {
      const Vector *row = &from[y][first * stride][vector % PANEL];
      // Or the compiler keeps a register for each pixel's offset, and runs out.
      __asm__("" : "+r"(row));
      UNROLLED for (int x = 0; x < taps; x++) {
        UNROLLED for (int i = 0; i < pixels; i++) sums[i] += row[(i * stride + x) * PANEL] * weights[x];
      }
    }
    UNROLLED for (int i = 0; i < pixels; i++, to += pixel) {
      if (is_int8) {
        store_bytes(to, to_integers(clamp(sums[i] * scale, least, most), layer->zero_out + INT8_OFFSET));
      } else {
        store(to, clamp(sums[i], least, most));
      }
    }
  }
}

INLINE void depthwise_tiles(bool is_int8, int taps, int stride, const Layer *layer, int panel, Cell *const *from,
                            int count, char *to) {
  // There is too little work in these to compile every size.
  bool is_odd = tile_for(count) == ODD_TILE;
  for (int vector = panel * PANEL; vector < panel * PANEL + vectors_in(layer, panel); vector++) {
    if (count <= SHORT_TILE) {
      depthwise_vector(is_int8, SHORT_TILE, taps, stride, layer, vector, from, count, to);
    } else if (is_odd) {
      depthwise_vector(is_int8, ODD_TILE, taps, stride, layer, vector, from, count, to);
    } else {
      depthwise_vector(is_int8, TILE, taps, stride, layer, vector, from, count, to);
    }
  }
}

INLINE void depthwise_panel(bool is_int8, const Layer *layer, int panel, Cell *const *from, int count, char *to) {
  if (layer->taps == 3 && layer->stride == 1) depthwise_tiles(is_int8, 3, 1, layer, panel, from, count, to);
  if (layer->taps == 3 && layer->stride == 2) depthwise_tiles(is_int8, 3, 2, layer, panel, from, count, to);
  if (layer->taps == 5 && layer->stride == 1) depthwise_tiles(is_int8, 5, 1, layer, panel, from, count, to);
  if (layer->taps == 5 && layer->stride == 2) depthwise_tiles(is_int8, 5, 2, layer, panel, from, count, to);
}

void depthwise_row(const Block *block, int panel, Cell *const *from, int count, char *to) {
  if (uses_int8(block)) return depthwise_panel(true, &block->depthwise, panel, from, count, to);
  return depthwise_panel(false, &block->depthwise, panel, from, count, to);
}
