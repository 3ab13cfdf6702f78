// The builder proposes the blocks. Nothing that it says is taken on trust, since a wrong size would corrupt memory.
#include "operators.h"

typedef struct {
  Context *context;
  const Numbers *nodes;
  // How many have been read.
  int done;
  bool is_int8;
  // The tensor that the last of those gives, and its channels. 0 channels before the first.
  int tensor, channels;
} Chain;

// NULL if no node lies so far ahead, or it is of another kind.
static const Node *peek(const Chain *chain, int ahead, int operation) {
  Node *node;
  Kernel *kernel;
  if (chain->done + ahead >= chain->nodes->count) return NULL;
  int index = chain->nodes->at[chain->done + ahead];
  if (chain->context->find_node(chain->context, index, &node, &kernel) != OK) return NULL;
  int inputs = operation == ADD ? 2 : 3;
  if (kernel->operation != operation || node->inputs->count != inputs || node->outputs->count != 1) return NULL;
  for (int i = 0; i < inputs; i++) {
    if (node->inputs->at[i] < 0) return NULL;
  }
  return node->options ? node : NULL;
}

static const Tensor *tensor_at(const Chain *chain, int index) { return &chain->context->tensors[index]; }

static bool is_constant(const Tensor *tensor, int type, int rank) {
  return tensor->type == type && tensor->storage == CONSTANT && !tensor->sparsity && tensor->shape->count == rank;
}

static bool has_scales(const Tensor *tensor) {
  return tensor->quantization == AFFINE && tensor->affine && tensor->affine->scales && tensor->affine->zeros;
}

// Whether a tensor can pass between layers.
static bool is_activation(const Chain *chain, int index) {
  const Tensor *tensor = tensor_at(chain, index);
  if (!chain->is_int8) return tensor->type == FLOAT32;
  if (tensor->type != INT8 || !has_scales(tensor)) return false;
  return tensor->affine->scales->count == 1 && tensor->affine->zeros->count == 1;
}

static float scale_of(const Chain *chain, int index) { return tensor_at(chain, index)->affine->scales->at[0]; }
static int zero_of(const Chain *chain, int index) { return tensor_at(chain, index)->affine->zeros->at[0]; }

// A bound of an activation, in the terms of `Layer`.
static float bound_in(const Chain *chain, int index, float bound) {
  if (!chain->is_int8) return bound;
  int zero = zero_of(chain, index);
  return rintf(fminf(fmaxf(bound / scale_of(chain, index) + zero, INT8_MIN), INT8_MAX)) - zero;
}

static bool read_scales(const Tensor *weights, int axis, Constants *constants) {
  if (!has_scales(weights)) return false;
  const Affine *affine = weights->affine;
  for (int i = 0; i < affine->zeros->count; i++) {
    if (affine->zeros->at[i]) return false;
  }
  constants->scales = affine->scales->at;
  constants->scale_count = affine->scales->count;
  return affine->scales->count == 1 || (affine->axis == axis && affine->scales->count == weights->shape->at[axis]);
}

// A layer's options and the sizes of its weights, as if it were a convolution. False if it breaks its kind's limits.
static bool read_form(const Node *node, int operation, const Numbers *shape, ConvOptions *options, int sizes[4]) {
  if (operation == FULLY_CONNECTED) {
    const DenseOptions *own = node->options;
    *options = (ConvOptions){.padding = VALID, .strides = {1, 1}, .activation = own->activation, .dilations = {1, 1}};
    memcpy(sizes, (int[]){shape->at[0], 1, 1, shape->at[1]}, 4 * sizeof *sizes);
    return own->weights_format == 0;
  }
  memcpy(sizes, shape->at, 4 * sizeof *sizes);
  if (operation == CONV_2D) {
    *options = *(const ConvOptions *)node->options;
    return true;
  }
  const DepthwiseOptions *own = node->options;
  *options = (ConvOptions){
      .padding = own->padding,
      .strides = {own->strides[0], own->strides[1]},
      .activation = own->activation,
      .dilations = {own->dilations[0], own->dilations[1]},
  };
  return sizes[0] == 1 && (sizes[1] == 3 || sizes[1] == 5) && own->strides[0] <= 2;
}

static bool read_layer(Chain *chain, int operation, Layer *layer, Constants *constants) {
  const Node *node = peek(chain, 0, operation);
  if (!node) return false;
  int input = node->inputs->at[0], output = node->outputs->at[0];
  const Tensor *weights = tensor_at(chain, node->inputs->at[1]), *bias = tensor_at(chain, node->inputs->at[2]);
  if (input != chain->tensor || !is_activation(chain, input) || !is_activation(chain, output)) return false;
  if (!is_constant(weights, chain->is_int8 ? INT8 : FLOAT32, operation == FULLY_CONNECTED ? 2 : 4)) return false;
  if (!is_constant(bias, chain->is_int8 ? INT32 : FLOAT32, 1)) return false;

  ConvOptions options;
  int sizes[4];
  // That of the weights' output channels.
  int axis = operation == DEPTHWISE_CONV_2D ? 3 : 0;
  if (!read_form(node, operation, weights->shape, &options, sizes)) return false;
  if (sizes[1] < 1 || sizes[1] != sizes[2] || sizes[3] < 1) return false;
  if (chain->channels && sizes[3] != chain->channels) return false;
  if (sizes[axis] < FEWEST_CHANNELS || bias->shape->at[0] != sizes[axis]) return false;
  if (options.strides[0] < 1 || options.strides[0] != options.strides[1]) return false;
  if (options.dilations[0] != 1 || options.dilations[1] != 1 || options.activation > RELU_6) return false;

  *layer = (Layer){
      .channels_in = sizes[3],
      .channels_out = sizes[axis],
      .taps = sizes[1],
      .stride = options.strides[0],
      .is_padded = options.padding == SAME,
      .least = bound_in(chain, output, least_of(options.activation)),
      .most = bound_in(chain, output, most_of(options.activation)),
  };
  *constants = (Constants){.weights = weights->values, .bias = bias->values};
  if (chain->is_int8) {
    if (!read_scales(weights, axis, constants)) return false;
    layer->zero_in = zero_of(chain, input);
    layer->zero_out = zero_of(chain, output);
    constants->scale_in = scale_of(chain, input);
    constants->scale_out = scale_of(chain, output);
  }
  chain->done++;
  chain->tensor = output;
  chain->channels = layer->channels_out;
  return true;
}

// int8 is added in fixed point, with 20 bits for the larger of the two factors.
static bool read_factors(const Chain *chain, int input, int output, Residual *residual) {
  float step = scale_of(chain, output);
  float ratios[] = {scale_of(chain, input) / step, scale_of(chain, chain->tensor) / step};
  float largest = fmaxf(ratios[0], ratios[1]);
  if (!(largest >= 0x1p-10f && largest < 0x1p8f)) return false;
  residual->shift = 20 - ilogbf(largest);
  for (int i = 0; i < 2; i++) residual->factors[i] = lrintf(ldexpf(ratios[i], residual->shift));
  // The half makes the shift round. The block's output already counts from its zero point.
  residual->offset = (1 << (residual->shift - 1)) - residual->factors[0] * zero_of(chain, input);
  residual->zero = zero_of(chain, output);
  return true;
}

static bool read_residual(Chain *chain, int input, Residual *residual) {
  const Node *node = peek(chain, 0, ADD);
  const int *terms = node->inputs->at;
  int output = node->outputs->at[0], activation = ((const AddOptions *)node->options)->activation;
  bool adds_the_ends = terms[0] == input ? terms[1] == chain->tensor : terms[0] == chain->tensor && terms[1] == input;
  if (!adds_the_ends || !is_activation(chain, output) || activation > RELU_6) return false;
  residual->least = bound_in(chain, output, least_of(activation));
  residual->most = bound_in(chain, output, most_of(activation));
  if (chain->is_int8 && !read_factors(chain, input, output, residual)) return false;
  chain->done++;
  chain->tensor = output;
  return true;
}

static bool keeps_size(const Layer *layer) { return layer->stride == 1 && (layer->is_padded || layer->taps == 1); }

static bool keeps_shape(const Block *block) {
  if (block->has_expand && !keeps_size(&block->expand)) return false;
  if (block->has_depthwise && !keeps_size(&block->depthwise)) return false;
  return keeps_size(&block->project) && block->project.channels_out == channels_into(block);
}

static bool read_layers(Chain *chain, Reading *reading) {
  Block *block = &reading->block;
  // Whatever comes before the depthwise layer expands.
  block->has_expand = peek(chain, 1, DEPTHWISE_CONV_2D);
  if (block->has_expand && !read_layer(chain, CONV_2D, &block->expand, &reading->expand)) return false;
  block->has_depthwise = peek(chain, 0, DEPTHWISE_CONV_2D);
  if (!block->has_depthwise) {
    reading->is_dense = peek(chain, 0, FULLY_CONNECTED);
    return read_layer(chain, reading->is_dense ? FULLY_CONNECTED : CONV_2D, &block->project, &reading->project);
  }
  if (!read_layer(chain, DEPTHWISE_CONV_2D, &block->depthwise, &reading->depthwise)) return false;
  if (!read_layer(chain, CONV_2D, &block->project, &reading->project)) return false;
  return block->project.taps == 1 && block->project.stride == 1;
}

bool read_block(Context *context, const Numbers *nodes, Reading *reading) {
  Chain chain = {.context = context, .nodes = nodes};
  const Node *first = peek(&chain, 0, CONV_2D);
  if (!first) first = peek(&chain, 0, DEPTHWISE_CONV_2D);
  if (!first) first = peek(&chain, 0, FULLY_CONNECTED);
  if (!first) return false;
  chain.tensor = first->inputs->at[0];
  chain.is_int8 = TAKES_INT8 && tensor_at(&chain, chain.tensor)->type == INT8;
  *reading = (Reading){.input = chain.tensor, .block.is_int8 = chain.is_int8};
  if (!read_layers(&chain, reading)) return false;

  Block *block = &reading->block;
  block->has_residual = peek(&chain, 0, ADD);
  if (block->has_residual && !(keeps_shape(block) && read_residual(&chain, reading->input, &block->residual))) {
    return false;
  }
  reading->output = chain.tensor;
  return chain.done == nodes->count;
}
