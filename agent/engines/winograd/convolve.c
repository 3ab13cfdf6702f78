// Cuts pictures into patches, and sends each the way that suits it.
#include <string.h>

#include "patch.h"

bool convolution_open(Convolution *layer, const float *weights) {
  layer->zeros = calloc(layer->channels_in, sizeof(float));
  return layer->zeros && winograd_open(layer, weights) && plain_open(layer, weights) && contrast_open(layer, weights);
}

void convolution_close(Convolution *layer) {
  free(layer->zeros);
  release(layer->transformed);
  release(layer->packed);
  free(layer->gains);
}

float *scratch_for(int channels_in) {
  size_t floats = (size_t)(channels_in + GROUP) * BLOCK * POINTS;
  float *scratch = allocate(floats);
  return scratch ? memset(scratch, 0, floats * sizeof(float)) : NULL;
}

void scratch_free(float *scratch) { release(scratch); }

// `side` is a constant wherever this is inlined.
INLINE void find_window(int side, const Convolution *layer, const float *picture, int height, int width, int top,
                        int left, Patch *patch) {
  for (int y = top; y < top + side; y++) {
    UNROLLED for (int i = 0; i < side; i++) {
      int x = left + i;
      bool inside = y >= 0 && y < height && x >= 0 && x < width;
      patch->window[y - top][i] = inside ? picture + ((size_t)y * width + x) * layer->channels_in : layer->zeros;
    }
  }
}

void convolve(const Convolution *layer, const float *input, float *output, int pictures, int height, int width,
              float *scratch) {
  int padding = layer->padding, lost = layer->taps - 1 - 2 * padding;
  int rows = height - lost, columns = width - lost, count = 0;
  size_t line = (size_t)columns * layer->channels_out;
  Patch patches[BLOCK];
  for (; pictures > 0; pictures--, input += (size_t)height * width * layer->channels_in, output += rows * line) {
    for (int y = 0; y < rows; y += PATCH) {
      for (int x = 0; x < columns; x += PATCH) {
        Patch *patch = &patches[count];
        if (window_side(layer) == NARROW) {
          find_window(NARROW, layer, input, height, width, y - padding, x - padding, patch);
        } else {
          find_window(WIDE, layer, input, height, width, y - padding, x - padding, patch);
        }
        patch->output = output + y * line + (size_t)x * layer->channels_out;
        patch->line = line;
        patch->rows = rows - y < PATCH ? rows - y : PATCH;
        patch->columns = columns - x < PATCH ? columns - x : PATCH;
        if (!is_even(layer, patch)) {
          plain_patch(layer, patch);
        } else if (++count == BLOCK) {
          winograd_block(layer, patches, count, scratch);
          count = 0;
        }
      }
    }
  }
  if (count) winograd_block(layer, patches, count, scratch);
}
