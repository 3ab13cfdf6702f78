// The plain way, for patches that Winograd's would spoil. A picture may have many, so it has to be as fast as LiteRT's.
#include "patch.h"

// One row of a patch is too few sums to keep the widest registers busy.
enum { ROWS = HELD / PATCH > 1 ? 2 : 1 };

// `packed` is [group of outputs][tap][input channel][GROUP].
bool plain_open(Convolution *layer, const float *weights) {
  size_t each = (size_t)layer->taps * layer->taps * layer->channels_in;
  if (!(layer->packed = allocate(each * layer->channels_out))) return false;
  for (int out = 0; out < layer->channels_out; out++) {
    float *to = layer->packed + out / GROUP * each * GROUP + out % GROUP;
    for (size_t at = 0; at < each; at++) to[at * GROUP] = *weights++;
  }
  return true;
}

// `taps` is a constant wherever this is inlined.
INLINE void plain_rows(int taps, const Convolution *layer, const Patch *patch, int top, int first) {
  const float *weights = layer->packed + (size_t)first * taps * taps * layer->channels_in;
  Vector sums[ROWS * PATCH][PARTS];
  UNROLLED for (int i = 0; i < ROWS * PATCH; i++) {
    UNROLLED for (int part = 0; part < PARTS; part++) sums[i][part] = load(layer->bias + first + part * LANES);
  }
  for (int tap = 0; tap < taps * taps; tap++) {
    const float *pixels[ROWS * PATCH];
    UNROLLED for (int i = 0; i < ROWS * PATCH; i++) {
      pixels[i] = patch->window[top + i / PATCH + tap / taps][i % PATCH + tap % taps];
    }
    for (int channel = 0; channel < layer->channels_in; channel++, weights += GROUP) {
      UNROLLED for (int i = 0; i < ROWS * PATCH; i++) {
        Vector value = splat(pixels[i][channel]);
        UNROLLED for (int part = 0; part < PARTS; part++) sums[i][part] += value * load(weights + part * LANES);
      }
    }
  }
  UNROLLED for (int i = 0; i < ROWS * PATCH; i++) {
    int y = top + i / PATCH, x = i % PATCH;
    if (y >= patch->rows || x >= patch->columns) continue;
    float *pixel = patch->output + y * patch->line + (size_t)x * layer->channels_out + first;
    UNROLLED for (int part = 0; part < PARTS; part++) {
      store(pixel + part * LANES, clamp(sums[i][part], splat(layer->least), splat(layer->most)));
    }
  }
}

void plain_patch(const Convolution *layer, const Patch *patch) {
  for (int first = 0; first < layer->channels_out; first += GROUP) {
    for (int top = 0; top < patch->rows; top += ROWS) {
      if (layer->taps == 3) {
        plain_rows(3, layer, patch, top, first);
      } else {
        plain_rows(5, layer, patch, top, first);
      }
    }
  }
}
