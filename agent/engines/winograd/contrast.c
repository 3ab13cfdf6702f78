// In Winograd's method each input's rounding error reaches the whole patch, and so does NaN. That would show in an output
// whose own pixels are far smaller than the rest of the window, as beside a marker for "no data".
//
// Sizes are compared as energies: what a pixel adds to the square of a usual output. So no scale is assumed.
#include "patch.h"

// The window's energy over an output's. It is 4 or less where all pixels are alike, and errors grow with its square root.
// A wide window's errors are nearly four times a narrow one's.
#define MOST_CONTRAST(taps) ((taps) == 3 ? 4096.0f : 256.0f)
#define MOST_ENERGY 1e30f

bool contrast_open(Convolution *layer, const float *weights) {
  int ins = layer->channels_in, outs = layer->channels_out, area = layer->taps * layer->taps;
  if (!(layer->gains = calloc(ins, sizeof(float)))) return false;
  for (int tap = 0; tap < area * outs; tap++, weights += ins) {
    for (int in = 0; in < ins; in++) layer->gains[in] += weights[in] * weights[in] / (area * outs);
  }
  layer->bias_energy = 0;
  for (int out = 0; out < outs; out++) layer->bias_energy += layer->bias[out] * layer->bias[out] / outs;
  return true;
}

INLINE float total(Vector value) {
  typedef float Four __attribute__((vector_size(4 * sizeof(float))));
  union { Vector whole; Four parts[LANES / 4]; } split = {value};
  UNROLLED for (int part = 1; part < LANES / 4; part++) split.parts[0] += split.parts[part];
  return (split.parts[0][0] + split.parts[0][1]) + (split.parts[0][2] + split.parts[0][3]);
}

// Of a square of the window. `side` is a constant wherever this is inlined.
INLINE float energy(const Convolution *layer, const Patch *patch, int top, int left, int side) {
  Vector sum = splat(0);
  for (int channel = 0; channel < layer->channels_in; channel += LANES) {
    Vector gains = load(layer->gains + channel), squares = splat(0);
    UNROLLED for (int y = top; y < top + side; y++) {
      Vector row = splat(0);
      UNROLLED for (int x = left; x < left + side; x++) {
        Vector value = load(patch->window[y][x] + channel);
        row += value * value;
      }
      squares += row;
    }
    sum += gains * squares;
  }
  return total(sum);
}

// `taps` is a constant wherever this is inlined.
INLINE bool is_even_for(int taps, const Convolution *layer, const Patch *patch) {
  float whole = energy(layer, patch, 0, 0, PATCH + taps - 1), needed = whole / MOST_CONTRAST(taps) - layer->bias_energy;
  if (!(whole < MOST_ENERGY)) return false;
  if (needed <= 0) return true;
  // The outputs in each corner share one of the window's four middle pixels, which is nearly always enough.
  int middle = taps / 2 + 1;
  for (int top = 0; top < patch->rows; top += 2) {
    for (int left = 0; left < patch->columns; left += 2) {
      if (energy(layer, patch, middle + top / 2, middle + left / 2, 1) >= needed) continue;
      for (int y = top; y < top + 2 && y < patch->rows; y++) {
        for (int x = left; x < left + 2 && x < patch->columns; x++) {
          if (energy(layer, patch, y, x, taps) < needed) return false;
        }
      }
    }
  }
  return true;
}

bool is_even(const Convolution *layer, const Patch *patch) {
  return layer->taps == 3 ? is_even_for(3, layer, patch) : is_even_for(5, layer, patch);
}
