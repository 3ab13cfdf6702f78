// Reads a block out of LiteRT's operators.
#pragma once

#include "../compiled/litert.h"
#include "block.h"

typedef struct {
  // Without its packed weights.
  Block block;
  Constants expand, depthwise, project;
  // Tensors.
  int input, output;
  // A fully connected layer is run as a 1x1 convolution, whose one line of pixels is its rows.
  bool is_dense;
} Reading;

// False unless these nodes, in this order, make a block that this library can run.
bool read_block(Context *context, const Numbers *nodes, Reading *reading);
