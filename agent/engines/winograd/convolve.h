// A 3x3 or 5x5 convolution with stride 1 on float32, channels last, by Winograd's F(4x4, 3x3) or F(4x4, 5x5).
#pragma once

#include <stdbool.h>

// Both channel counts must be multiples of this.
enum { GROUP = 16 };

typedef struct {
  int channels_in, channels_out;
  // Of the kernel, each way: 3 or 5.
  int taps;
  // Pixels of zeros at each edge. `taps / 2` keeps the size.
  int padding;
  // Outputs are clamped to these.
  float least, most;
  // It must last as long as the convolution is used.
  const float *bias;
  // Zero until `convolution_open` makes them.
  float *zeros, *transformed, *packed, *gains, bias_energy;
} Convolution;

// `weights` is [out][taps][taps][in]. False if memory is short. It must be closed either way.
bool convolution_open(Convolution *layer, const float *weights);
void convolution_close(Convolution *layer);

// Room for `convolve` to work in, for layers of up to this many input channels. NULL if memory is short.
float *scratch_for(int channels_in);
void scratch_free(float *scratch);

// `height` and `width` are the input's. A picture's answer does not depend on its place among the others.
void convolve(const Convolution *layer, const float *input, float *output, int pictures, int height, int width,
              float *scratch);
