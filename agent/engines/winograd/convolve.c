// Each 4x4 patch of output comes from a 6x6 window of input. Window and weights are turned into values of polynomials at
// 36 points, multiplied there, and turned back: 36 products for each pair of channels, where the plain way needs 144.
// The method is from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
#include "convolve.h"

#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

// Floats in a register, and how many patches' sums the registers hold at once.
#if defined(__AVX512F__)
enum { LANES = 16, HELD = 12 };
#elif defined(__AVX2__)
enum { LANES = 8, HELD = 6 };
#else
enum { LANES = 4, HELD = 6 };
#endif

enum { PATCH = 4, WINDOW = 6, POINTS = WINDOW * WINDOW, PARTS = GROUP / LANES };
// Patches that go through all three steps together, so that what passes between the steps stays in the cache.
enum { BLOCK = 24 };

// The points are 0, A, -A, B, -B and infinity. These round less than the usual 1 and 2.
#define A 0.625f
#define B 1.5f
// A value's rounding error reaches its whole patch. So where outputs are large (by their root mean square), and one pixel
// of the window is this many times another, as beside a marker for "no data", the patch is worked out the plain way.
#define LARGE 16.0f
#define CONTRAST 64.0f

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));
typedef int Mask __attribute__((vector_size(LANES * sizeof(int))));
// One patch, for one group of channels.
typedef float Spectrum[POINTS][GROUP];

typedef struct {
  // The channels of each pixel. Those outside the picture are zeros.
  const float *window[WINDOW][WINDOW];
  float *output;
  // Less than PATCH at the far edges.
  int rows, columns;
  enum { UNKNOWN, EVEN, UNEVEN } evenness;
} Patch;

INLINE Vector load(const float *from) { return *(const Vector *)from; }
INLINE void store(float *to, Vector value) { *(Vector *)to = value; }
INLINE Vector splat(float value) { return value - (Vector){0}; }
INLINE Vector choose(Mask mask, Vector yes, Vector no) { return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no)); }

INLINE float total(Vector value) {
  typedef float Four __attribute__((vector_size(4 * sizeof(float))));
  union { Vector whole; Four parts[LANES / 4]; } split = {value};
  UNROLLED for (int part = 1; part < LANES / 4; part++) split.parts[0] += split.parts[part];
  return (split.parts[0][0] + split.parts[0][1]) + (split.parts[0][2] + split.parts[0][3]);
}

static float *allocate(size_t floats) { return aligned_alloc(64, floats * sizeof(float)); }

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
static void transform_weights(Convolution *layer, int out, int in) {
  size_t channels = layer->channels_in;
  const float *taps = layer->weights + out * 9 * channels + in;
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

bool convolution_open(Convolution *layer) {
  layer->transformed = allocate((size_t)POINTS * layer->channels_in * layer->channels_out);
  layer->zeros = calloc(layer->channels_in, sizeof(float));
  if (!layer->transformed || !layer->zeros) return false;
  for (int group = 0; group < layer->channels_out; group += GROUP) {
    for (int in = 0; in < layer->channels_in; in++) {
      for (int out = group; out < group + GROUP; out++) transform_weights(layer, out, in);
    }
  }
  return true;
}

void convolution_close(Convolution *layer) {
  free(layer->transformed);
  free(layer->zeros);
  layer->transformed = layer->zeros = NULL;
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

INLINE Vector clamp(Vector value, Vector least, Vector most) {
  value = choose(value < least, least, value);
  return choose(value > most, most, value);
}

// Returns the mean of the outputs' squares.
INLINE float finish_patch(const Convolution *layer, const Patch *patch, size_t line, int first, Spectrum from) {
  size_t channels = layer->channels_out;
  Vector least = splat(layer->least), most = splat(layer->most), squares = splat(0);
  for (int lane = 0; lane < GROUP; lane += LANES) {
    Vector half[PATCH][WINDOW], in[WINDOW], out[PATCH], bias = load(layer->bias + first + lane);
    for (int x = 0; x < WINDOW; x++) {
      UNROLLED for (int y = 0; y < WINDOW; y++) in[y] = load(from[y * WINDOW + x] + lane);
      gather(in, out);
      UNROLLED for (int y = 0; y < PATCH; y++) half[y][x] = out[y];
    }
    for (int y = 0; y < PATCH; y++) {
      gather(half[y], out);
      squares += (out[0] * out[0] + out[1] * out[1]) + (out[2] * out[2] + out[3] * out[3]);
      UNROLLED for (int x = 0; x < PATCH; x++) {
        if (y < patch->rows && x < patch->columns) {
          store(patch->output + y * line + x * channels + first + lane, clamp(out[x] + bias, least, most));
        }
      }
    }
  }
  return total(squares) / (PATCH * PATCH * GROUP);
}

// The plain way.

static bool is_uneven(const Convolution *layer, const Patch *patch) {
  float least = INFINITY, most = 0;
  for (int at = 0; at < POINTS; at++) {
    const float *pixel = patch->window[at / WINDOW][at % WINDOW];
    if (pixel == layer->zeros) continue;
    Vector squares = splat(0);
    for (int in = 0; in < layer->channels_in; in += LANES) squares += load(pixel + in) * load(pixel + in);
    // Tolerances have a floor, so a pixel counts as at least 1.
    float energy = total(squares) / layer->channels_in + 1;
    least = energy < least ? energy : least;
    most = energy > most ? energy : most;
  }
  return most > CONTRAST * CONTRAST * least;
}

INLINE bool is_spoilt(const Convolution *layer, Patch *patch, float mean_square) {
  if (mean_square < LARGE * LARGE) return false;
  if (patch->evenness == UNKNOWN) patch->evenness = is_uneven(layer, patch) ? UNEVEN : EVEN;
  return patch->evenness == UNEVEN || !isfinite(mean_square);
}

static float plain_pixel(const Convolution *layer, const Patch *patch, int y, int x, int channel) {
  const float *weights = layer->weights + (size_t)channel * 9 * layer->channels_in;
  Vector sums = splat(0);
  for (int tap = 0; tap < 9; tap++, weights += layer->channels_in) {
    const float *pixel = patch->window[y + tap / 3][x + tap % 3];
    for (int in = 0; in < layer->channels_in; in += LANES) sums += load(pixel + in) * load(weights + in);
  }
  float sum = total(sums) + layer->bias[channel];
  return sum < layer->least ? layer->least : sum > layer->most ? layer->most : sum;
}

static void plain_patch(const Convolution *layer, const Patch *patch, size_t line, int first) {
  for (int y = 0; y < patch->rows; y++) {
    for (int x = 0; x < patch->columns; x++) {
      float *pixel = patch->output + y * line + (size_t)x * layer->channels_out;
      for (int channel = first; channel < first + GROUP; channel++) {
        pixel[channel] = plain_pixel(layer, patch, y, x, channel);
      }
    }
  }
}

// The whole.

float *scratch_for(int channels_in) {
  size_t floats = (size_t)(channels_in + GROUP) * BLOCK * POINTS;
  float *scratch = allocate(floats);
  return scratch ? memset(scratch, 0, floats * sizeof(float)) : NULL;
}

static void convolve_block(const Convolution *layer, Patch *patches, int count, size_t line, float *scratch) {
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
    for (int i = 0; i < count; i++) {
      float mean_square = finish_patch(layer, &patches[i], line, first, products[i]);
      if (is_spoilt(layer, &patches[i], mean_square)) plain_patch(layer, &patches[i], line, first);
    }
  }
}

INLINE void find_window(const Convolution *layer, const float *picture, int height, int width, int top, int left,
                        Patch *patch) {
  for (int y = top; y < top + WINDOW; y++) {
    UNROLLED for (int i = 0; i < WINDOW; i++) {
      int x = left + i;
      bool inside = y >= 0 && y < height && x >= 0 && x < width;
      patch->window[y - top][i] = inside ? picture + ((size_t)y * width + x) * layer->channels_in : layer->zeros;
    }
  }
}

void convolve(const Convolution *layer, const float *input, float *output, int pictures, int height, int width,
              float *scratch) {
  int padding = layer->padding, rows = height + 2 * padding - 2, columns = width + 2 * padding - 2, count = 0;
  size_t line = (size_t)columns * layer->channels_out;
  Patch patches[BLOCK];
  for (; pictures > 0; pictures--, input += (size_t)height * width * layer->channels_in, output += rows * line) {
    for (int y = 0; y < rows; y += PATCH) {
      for (int x = 0; x < columns; x += PATCH) {
        Patch *patch = &patches[count];
        find_window(layer, input, height, width, y - padding, x - padding, patch);
        patch->output = output + y * line + (size_t)x * layer->channels_out;
        patch->rows = rows - y < PATCH ? rows - y : PATCH;
        patch->columns = columns - x < PATCH ? columns - x : PATCH;
        patch->evenness = UNKNOWN;
        if (++count == BLOCK) {
          convolve_block(layer, patches, count, line, scratch);
          count = 0;
        }
      }
    }
  }
  if (count) convolve_block(layer, patches, count, line, scratch);
}
