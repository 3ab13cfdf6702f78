// Each 4x4 patch of output comes from a 6x6 window of input. Window and weights are turned into values of polynomials at
// 36 points, multiplied there, and turned back: 36 products for each pair of channels, where the plain way needs 144.
// The method is from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
#include "patch.h"

// The points are 0, A, -A, B, -B and infinity. These round less than the usual 1 and 2.
#define A 0.625f
#define B 1.5f

// One patch, for one group of channels.
typedef float Spectrum[POINTS][GROUP];

// The weights.

static void spread_taps(const double taps[3], double out[WINDOW]) {
  const double points[] = {0, A, -A, B, -B};
  for (int i = 0; i < WINDOW - 1; i++) {
    double p = points[i], scale = 1;
    for (int j = 0; j < WINDOW - 1; j++) scale *= i == j ? 1 : p - points[j];
    out[i] = (taps[0] + p * taps[1] + p * p * taps[2]) / scale;
  }
  out[WINDOW - 1] = taps[2];
}

// `transformed` is [group of outputs][point][input channel][GROUP], the order in which `multiply` reads it.
static void transform_weights(Convolution *layer, const float *weights, int out, int in) {
  size_t channels = layer->channels_in;
  const float *taps = weights + out * 9 * channels + in;
  float *to = layer->transformed + (out / GROUP * POINTS * channels + in) * GROUP + out % GROUP;
  double across[3][WINDOW], down[WINDOW];
  for (int y = 0; y < 3; y++, taps += 3 * channels) {
    spread_taps((double[]){taps[0], taps[channels], taps[2 * channels]}, across[y]);
  }
  for (int x = 0; x < WINDOW; x++) {
    spread_taps((double[]){across[0][x], across[1][x], across[2][x]}, down);
    for (int y = 0; y < WINDOW; y++) to[(y * WINDOW + x) * channels * GROUP] = (float)down[y];
  }
}

bool winograd_open(Convolution *layer, const float *weights) {
  if (!(layer->transformed = allocate((size_t)POINTS * layer->channels_in * layer->channels_out))) return false;
  for (int group = 0; group < layer->channels_out; group += GROUP) {
    for (int in = 0; in < layer->channels_in; in++) {
      for (int out = group; out < group + GROUP; out++) transform_weights(layer, weights, out, in);
    }
  }
  return true;
}

// Step 1: from windows to points.

INLINE void spread(const Vector d[WINDOW], Vector out[WINDOW]) {
  Vector even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
  Vector even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
  out[0] = d[4] - (A * A + B * B) * d[2] + A * A * B * B * d[0];
  out[1] = even_a + A * odd_a;
  out[2] = even_a - A * odd_a;
  out[3] = even_b + B * odd_b;
  out[4] = even_b - B * odd_b;
  out[5] = d[5] - (A * A + B * B) * d[3] + A * A * B * B * d[1];
}

INLINE void transform_window(const Patch *patch, int channel, Spectrum to) {
  Vector half[WINDOW][WINDOW], in[WINDOW], out[WINDOW];
  for (int y = 0; y < WINDOW; y++) {
    UNROLLED for (int x = 0; x < WINDOW; x++) in[x] = load(patch->window[y][x] + channel);
    spread(in, out);
    UNROLLED for (int x = 0; x < WINDOW; x++) half[x][y] = out[x];
  }
  for (int x = 0; x < WINDOW; x++) {
    spread(half[x], out);
    UNROLLED for (int y = 0; y < WINDOW; y++) store(to[y * WINDOW + x] + channel % GROUP, out[y]);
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
static void multiply_block(int count, int groups, const float *weights, Spectrum *in, Spectrum *out) {
  for (int point = 0; point < POINTS; point++, weights += groups * GROUP * GROUP) {
    int done = 0;
    for (; count - done >= HELD - 1; done += HELD) multiply(HELD, point, groups, weights, in + done, out + done);
    for (; count - done >= 3; done += 4) multiply(4, point, groups, weights, in + done, out + done);
    if (done < count) multiply(2, point, groups, weights, in + done, out + done);
  }
}

// Step 3: from points to patches.

INLINE void gather(const Vector m[WINDOW], Vector out[PATCH]) {
  Vector even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  out[0] = m[0] + even_a + even_b;
  out[1] = A * odd_a + B * odd_b;
  out[2] = A * A * even_a + B * B * even_b;
  out[3] = m[5] + A * A * A * odd_a + B * B * B * odd_b;
}

INLINE void finish_patch(const Convolution *layer, const Patch *patch, int first, Spectrum from) {
  size_t channels = layer->channels_out, line = patch->line;
  Vector least = splat(layer->least), most = splat(layer->most);
  for (int lane = 0; lane < GROUP; lane += LANES) {
    Vector half[PATCH][WINDOW], in[WINDOW], out[PATCH], bias = load(layer->bias + first + lane);
    for (int x = 0; x < WINDOW; x++) {
      UNROLLED for (int y = 0; y < WINDOW; y++) in[y] = load(from[y * WINDOW + x] + lane);
      gather(in, out);
      UNROLLED for (int y = 0; y < PATCH; y++) half[y][x] = out[y];
    }
    for (int y = 0; y < PATCH; y++) {
      gather(half[y], out);
      UNROLLED for (int x = 0; x < PATCH; x++) {
        if (y < patch->rows && x < patch->columns) {
          store(patch->output + y * line + x * channels + first + lane, clamp(out[x] + bias, least, most));
        }
      }
    }
  }
}

void winograd_block(const Convolution *layer, const Patch *patches, int count, float *scratch) {
  // [patch], and [group of inputs][patch].
  Spectrum *products = (Spectrum *)scratch, *windows = products + BLOCK;
  for (int i = 0; i < count; i++) {
    for (int channel = 0; channel < layer->channels_in; channel += LANES) {
      transform_window(&patches[i], channel, windows[channel / GROUP * BLOCK + i]);
    }
  }
  for (int first = 0; first < layer->channels_out; first += GROUP) {
    const float *weights = layer->transformed + (size_t)first * POINTS * layer->channels_in;
    multiply_block(count, layer->channels_in / GROUP, weights, windows, products);
    for (int i = 0; i < count; i++) finish_patch(layer, &patches[i], first, products[i]);
  }
}
