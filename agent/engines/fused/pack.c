// Lays a layer's constants out in the order in which rows.c reads them.
#include <string.h>

#include "block.h"

// `weights_each` is how many vectors of weights each vector of outputs has.
static bool make_room(Layer *layer, size_t weights_each) {
  size_t vectors = (size_t)panels_of(layer) * PANEL;
  size_t floats = vectors * (weights_each + 2) * LANES;
  if (!(layer->weights = (Vector *)allocate(floats))) return false;
  memset(layer->weights, 0, floats * sizeof(float));
  layer->bias = layer->weights + vectors * weights_each;
  layer->scales = layer->bias + vectors;
  return true;
}

static float scale_of(const Constants *constants, int channel) {
  return constants->scale_in * constants->scales[constants->scale_count > 1 ? channel : 0] / constants->scale_out;
}

// The bias, less what the inputs' zero point and offset will add to the sum. It wraps around, as the sum does.
static uint32_t int8_bias(const Layer *layer, const Constants *constants, int channel) {
  size_t count = (size_t)layer->taps * layer->taps * layer->channels_in;
  const int8_t *weights = (const int8_t *)constants->weights + channel * count;
  uint32_t total = 0;
  for (size_t at = 0; at < count; at++) total += weights[at];
  return ((const uint32_t *)constants->bias)[channel] - total * (layer->zero_in + INT8_OFFSET);
}

// `weights` is [panel][row of the kernel][word][vector of the panel].
bool pack_convolution(Layer *layer, const Constants *constants, bool is_int8) {
  size_t words = words_of(layer, is_int8);
  size_t row_bytes = (size_t)layer->taps * layer->channels_in * value_bytes(is_int8);
  if (!make_room(layer, layer->taps * words)) return false;
  for (int vector = 0; vector < panels_of(layer) * PANEL; vector++) {
    for (int lane = 0; lane < LANES; lane++) {
      int channel = channel_of(layer, vector) + lane;
      const char *from = (const char *)constants->weights + channel * layer->taps * row_bytes;
      float *to = (float *)&layer->weights[vector / PANEL * layer->taps * words * PANEL + vector % PANEL] + lane;
      for (int row = 0; row < layer->taps; row++, from += row_bytes, to += words * PANEL * LANES) {
        size_t whole = row_bytes / 4;
        for (size_t word = 0; word < whole; word++) memcpy(to + word * PANEL * LANES, from + 4 * word, 4);
        memcpy(to + whole * PANEL * LANES, from + 4 * whole, row_bytes % 4);
      }
      if (is_int8) {
        uint32_t bias = int8_bias(layer, constants, channel);
        memcpy((float *)&layer->bias[vector] + lane, &bias, sizeof bias);
        layer->scales[vector][lane] = scale_of(constants, channel);
      } else {
        layer->bias[vector][lane] = ((const float *)constants->bias)[channel];
      }
    }
  }
  return true;
}

// `weights` is [vector][tap]. int8's become floats, whose sums of so few products are exact, and quicker. Only a bias
// near 2^24 or beyond makes them round, which seldom moves an output, and then by one step.
bool pack_depthwise(Layer *layer, const Constants *constants, bool is_int8) {
  int area = layer->taps * layer->taps;
  if (!make_room(layer, area)) return false;
  for (int vector = 0; vector < panels_of(layer) * PANEL; vector++) {
    for (int lane = 0; lane < LANES; lane++) {
      int channel = channel_of(layer, vector) + lane;
      for (int tap = 0; tap < area; tap++) {
        size_t at = (size_t)tap * layer->channels_out + channel;
        float weight = is_int8 ? ((const int8_t *)constants->weights)[at] : ((const float *)constants->weights)[at];
        layer->weights[vector * area + tap][lane] = weight;
      }
      if (is_int8) {
        layer->bias[vector][lane] = ((const int32_t *)constants->bias)[channel];
        layer->scales[vector][lane] = scale_of(constants, channel);
      } else {
        layer->bias[vector][lane] = ((const float *)constants->bias)[channel];
      }
    }
  }
  return true;
}

void block_close(Block *block) {
  release(block->expand.weights);
  release(block->depthwise.weights);
  release(block->project.weights);
}
