// Each 4x4 patch of output comes from a 6x6 window of input. Window and weights are turned into values of polynomials at
// 36 points, multiplied there, and turned back: 36 products for each pair of channels, where the plain way needs 144.
// With 5 taps the window is 8x8, and it is 64 products for 400.
// The method is from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
//
// A `side` is the window's, and is a constant wherever an inlined function takes one.
#include "patch.h"

// A narrow window's points are 0, A, -A, B, -B and infinity. These round less than the usual 1 and 2.
#define A 0.625f
#define B 1.5f
// A wide one's are 0, C, -C, D, -D, E, -E and infinity.
#define C 0.5f
#define D 1.0f
#define E 2.0f

// One patch, for one group of channels.
typedef float Spectrum[POINTS][GROUP];

// The weights.

// What each tap counts for at each point.
typedef double Factors[WIDE][WIDE];

static void find_factors(int taps, Factors factors) {
  static const double narrow[] = {0, A, -A, B, -B}, wide[] = {0, C, -C, D, -D, E, -E};
  int finite = PATCH + taps - 2;
  const double *points = finite + 1 == NARROW ? narrow : wide;
  for (int i = 0; i < finite; i++) {
    double factor = 1;
    for (int j = 0; j < finite; j++) factor /= i == j ? 1 : points[i] - points[j];
    for (int tap = 0; tap < taps; tap++, factor *= points[i]) factors[i][tap] = factor;
  }
  for (int tap = 0; tap < taps; tap++) factors[finite][tap] = tap == taps - 1;
}

// `transformed` is [group of outputs][point][input channel][GROUP], the order in which `multiply` reads it.
INLINE void transform_weights(int side, Convolution *layer, Factors factors, const float *weights, int out, int in) {
  size_t channels = layer->channels_in;
  int taps = side - PATCH + 1;
  const float *kernel = weights + out * taps * taps * channels + in;
  float *to = layer->transformed + (out / GROUP * side * side * channels + in) * GROUP + out % GROUP;
  for (int x = 0; x < side; x++) {
    double across[WIDE] = {0};
    UNROLLED for (int y = 0; y < taps; y++) {
      UNROLLED for (int tap = 0; tap < taps; tap++) across[y] += factors[x][tap] * kernel[(y * taps + tap) * channels];
    }
    for (int y = 0; y < side; y++) {
      double down = 0;
      UNROLLED for (int tap = 0; tap < taps; tap++) down += factors[y][tap] * across[tap];
      to[(y * side + x) * channels * GROUP] = (float)down;
    }
  }
}

bool winograd_open(Convolution *layer, const float *weights) {
  int side = window_side(layer);
  if (!(layer->transformed = allocate((size_t)side * side * layer->channels_in * layer->channels_out))) return false;
  Factors factors;
  find_factors(layer->taps, factors);
  for (int group = 0; group < layer->channels_out; group += GROUP) {
    for (int in = 0; in < layer->channels_in; in++) {
      for (int out = group; out < group + GROUP; out++) {
        if (side == NARROW) {
          transform_weights(NARROW, layer, factors, weights, out, in);
        } else {
          transform_weights(WIDE, layer, factors, weights, out, in);
        }
      }
    }
  }
  return true;
}

// Step 1: from windows to points.

INLINE void spread_narrow(const Vector *d, Vector *out) {
  Vector even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
  Vector even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
  out[0] = d[4] - (A * A + B * B) * d[2] + A * A * B * B * d[0];
  out[1] = even_a + A * odd_a;
  out[2] = even_a - A * odd_a;
  out[3] = even_b + B * odd_b;
  out[4] = even_b - B * odd_b;
  out[5] = d[5] - (A * A + B * B) * d[3] + A * A * B * B * d[1];
}

// At `point` and its negative. `q` and `r` are the other two.
INLINE void spread_pair(const Vector *d, float point, float q, float r, Vector out[2]) {
  float sum = q * q + r * r, product = q * q * r * r;
  Vector even = d[6] - sum * d[4] + product * d[2], odd = d[5] - sum * d[3] + product * d[1];
  out[0] = even + point * odd;
  out[1] = even - point * odd;
}

// The ends are this simple because D is 1 and E is 1 / C.
INLINE void spread_wide(const Vector *d, Vector *out) {
  out[0] = d[6] - d[0] + (C * C + D * D + E * E) * (d[2] - d[4]);
  spread_pair(d, C, D, E, out + 1);
  spread_pair(d, D, C, E, out + 3);
  spread_pair(d, E, C, D, out + 5);
  out[7] = d[7] - d[1] + (C * C + D * D + E * E) * (d[3] - d[5]);
}

INLINE void spread(int side, const Vector *d, Vector *out) {
  if (side == NARROW) {
    spread_narrow(d, out);
  } else {
    spread_wide(d, out);
  }
}

INLINE void transform_window(int side, const Patch *patch, int channel, Spectrum to) {
  Vector half[WIDE][WIDE], in[WIDE], out[WIDE];
  for (int y = 0; y < side; y++) {
    UNROLLED for (int x = 0; x < side; x++) in[x] = load(patch->window[y][x] + channel);
    spread(side, in, out);
    UNROLLED for (int x = 0; x < side; x++) half[x][y] = out[x];
  }
  for (int x = 0; x < side; x++) {
    spread(side, half[x], out);
    UNROLLED for (int y = 0; y < side; y++) store(to[y * side + x] + channel % GROUP, out[y]);
  }
}

// Step 2: at each point, a product of matrices. `count` is a constant wherever this is inlined.

INLINE void multiply(int count, int point, int groups, const float *weights, Spectrum *in, Spectrum *out) {
  Vector sums[HELD][PARTS];
  UNROLLED for (int i = 0; i < count; i++) {
    UNROLLED for (int part = 0; part < PARTS; part++) sums[i][part] = splat(0);
  }
  for (int group = 0; group < groups; group++, in += BLOCK) {
    _Pragma("GCC unroll 4") for (int channel = 0; channel < GROUP; channel++, weights += GROUP) {
      UNROLLED for (int i = 0; i < count; i++) {
        Vector value = splat(in[i][point][channel]);
        UNROLLED for (int part = 0; part < PARTS; part++) sums[i][part] += value * load(weights + part * LANES);
      }
    }
  }
  UNROLLED for (int i = 0; i < count; i++) {
    UNROLLED for (int part = 0; part < PARTS; part++) store(out[i][point] + part * LANES, sums[i][part]);
  }
}

// It may take one patch too many, whose products nobody reads.
static void multiply_block(int count, int points, int groups, const float *weights, Spectrum *in, Spectrum *out) {
  for (int point = 0; point < points; point++, weights += groups * GROUP * GROUP) {
    int done = 0;
    for (; count - done >= HELD - 1; done += HELD) multiply(HELD, point, groups, weights, in + done, out + done);
    for (; count - done >= 3; done += 4) multiply(4, point, groups, weights, in + done, out + done);
    if (done < count) multiply(2, point, groups, weights, in + done, out + done);
  }
}

// Step 3: from points to patches.

INLINE void gather_narrow(const Vector *m, Vector out[PATCH]) {
  Vector even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  out[0] = m[0] + even_a + even_b;
  out[1] = A * odd_a + B * odd_b;
  out[2] = A * A * even_a + B * B * even_b;
  out[3] = m[5] + A * A * A * odd_a + B * B * B * odd_b;
}

INLINE void gather_wide(const Vector *m, Vector out[PATCH]) {
  Vector even_c = m[1] + m[2], even_d = m[3] + m[4], even_e = m[5] + m[6];
  Vector odd_c = m[1] - m[2], odd_d = m[3] - m[4], odd_e = m[5] - m[6];
  out[0] = m[0] + even_c + even_d + even_e;
  out[1] = C * odd_c + D * odd_d + E * odd_e;
  out[2] = C * C * even_c + D * D * even_d + E * E * even_e;
  out[3] = m[7] + C * C * C * odd_c + D * D * D * odd_d + E * E * E * odd_e;
}

INLINE void gather(int side, const Vector *m, Vector out[PATCH]) {
  if (side == NARROW) {
    gather_narrow(m, out);
  } else {
    gather_wide(m, out);
  }
}

INLINE void finish_patch(int side, const Convolution *layer, const Patch *patch, int first, Spectrum from) {
  size_t channels = layer->channels_out, line = patch->line;
  Vector least = splat(layer->least), most = splat(layer->most);
  for (int lane = 0; lane < GROUP; lane += LANES) {
    Vector half[PATCH][WIDE], in[WIDE], out[PATCH], bias = load(layer->bias + first + lane);
    for (int x = 0; x < side; x++) {
      UNROLLED for (int y = 0; y < side; y++) in[y] = load(from[y * side + x] + lane);
      gather(side, in, out);
      UNROLLED for (int y = 0; y < PATCH; y++) half[y][x] = out[y];
    }
    for (int y = 0; y < PATCH; y++) {
      gather(side, half[y], out);
      UNROLLED for (int x = 0; x < PATCH; x++) {
        if (y < patch->rows && x < patch->columns) {
          store(patch->output + y * line + x * channels + first + lane, clamp(out[x] + bias, least, most));
        }
      }
    }
  }
}

INLINE void block_for(int side, const Convolution *layer, const Patch *patches, int count, float *scratch) {
  // [patch], and [group of inputs][patch].
  Spectrum *products = (Spectrum *)scratch, *windows = products + BLOCK;
  for (int i = 0; i < count; i++) {
    for (int channel = 0; channel < layer->channels_in; channel += LANES) {
      transform_window(side, &patches[i], channel, windows[channel / GROUP * BLOCK + i]);
    }
  }
  for (int first = 0; first < layer->channels_out; first += GROUP) {
    const float *weights = layer->transformed + (size_t)first * side * side * layer->channels_in;
    multiply_block(count, side * side, layer->channels_in / GROUP, weights, windows, products);
    for (int i = 0; i < count; i++) finish_patch(side, layer, &patches[i], first, products[i]);
  }
}

void winograd_block(const Convolution *layer, const Patch *patches, int count, float *scratch) {
  if (window_side(layer) == NARROW) {
    block_for(NARROW, layer, patches, count, scratch);
  } else {
    block_for(WIDE, layer, patches, count, scratch);
  }
}
