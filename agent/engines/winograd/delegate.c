// A LiteRT delegate that takes the convolutions named in its one option, such as "3 4 7", and leaves all else to XNNPACK.
// Each serves one interpreter.
#include <stdlib.h>
#include <string.h>

#include "../compiled/litert.h"
#include "convolve.h"

typedef struct {
  Delegate delegate;
  const Context *main_graph;
  // Shared by the layers, which run one at a time, and its room in input channels.
  float *scratch;
  int room;
  char nodes[];
} Winograd;

typedef struct {
  Convolution convolution;
  const float *weights;
  int input, output;
  const Winograd *owner;
} Layer;

static bool is_constant(const Tensor *tensor, int rank) {
  return tensor->type == FLOAT32 && tensor->storage == CONSTANT && tensor->shape->count == rank;
}

// False unless the node is a convolution that `convolve` can do.
static bool describe(Context *context, int index, Layer *layer) {
  Node *node;
  Kernel *kernel;
  if (context->find_node(context, index, &node, &kernel) != OK) return false;
  if (kernel->operation != CONV_2D || node->inputs->count != 3 || node->inputs->at[2] < 0) return false;
  const ConvOptions *options = node->options;
  for (int axis = 0; axis < 2; axis++) {
    if (options->strides[axis] != 1 || options->dilations[axis] != 1) return false;
  }
  const Tensor *weights = &context->tensors[node->inputs->at[1]];
  const Tensor *bias = &context->tensors[node->inputs->at[2]];
  if (!is_constant(weights, 4) || !is_constant(bias, 1) || options->activation > RELU_6) return false;
  const int *sizes = weights->shape->at;
  int taps = sizes[1];
  if ((taps != 3 && taps != 5) || sizes[2] != taps || sizes[0] % GROUP || sizes[3] % GROUP) return false;
  layer->convolution = (Convolution){
      .channels_in = sizes[3], .channels_out = sizes[0], .taps = taps, .padding = options->padding == SAME ? taps / 2 : 0,
      .least = least_of(options->activation), .most = most_of(options->activation), .bias = bias->values,
  };
  layer->weights = weights->values;
  layer->input = node->inputs->at[0];
  layer->output = node->outputs->at[0];
  return bias->shape->at[0] == sizes[0] && context->tensors[layer->input].type == FLOAT32;
}

static void close_layer(Context *context, void *state) {
  (void)context;
  if (state) convolution_close(&((Layer *)state)->convolution);
  free(state);
}

static void *open_layer(Context *context, const Assignment *assignment, size_t length) {
  (void)length;
  Layer *layer = calloc(1, sizeof *layer);
  bool suits = layer && describe(context, assignment->nodes->at[0], layer);
  if (!suits || !convolution_open(&layer->convolution, layer->weights)) {
    close_layer(context, layer);
    return NULL;
  }
  layer->owner = assignment->delegate->state;
  return layer;
}

static Status resize_layer(Context *context, Node *node) {
  const Layer *layer = node->state;
  if (!layer) return refuse(context, "There is no memory for a convolution's weights.");
  const Numbers *in = context->tensors[layer->input].shape;
  if (in->count != 4 || in->at[3] != layer->convolution.channels_in) {
    return refuse(context, "A convolution was given the wrong number of axes or channels.");
  }
  int lost = layer->convolution.taps - 1 - 2 * layer->convolution.padding;
  if (in->at[1] < lost || in->at[2] < lost) return refuse(context, "A picture is too small for a convolution.");
  Numbers *shape = numbers(4, (int[]){in->at[0], in->at[1] - lost, in->at[2] - lost, layer->convolution.channels_out});
  return shape ? context->resize_tensor(context, &context->tensors[layer->output], shape) : FAILED;
}

static Status run_layer(Context *context, Node *node) {
  const Layer *layer = node->state;
  const Tensor *input = &context->tensors[layer->input], *output = &context->tensors[layer->output];
  const int *sizes = input->shape->at;
  convolve(&layer->convolution, input->values, output->values, sizes[0], sizes[1], sizes[2], layer->owner->scratch);
  return OK;
}

static bool make_room(Winograd *winograd, int channels) {
  if (channels <= winograd->room) return true;
  float *larger = scratch_for(channels);
  if (!larger) return false;
  scratch_free(winograd->scratch);
  winograd->scratch = larger;
  winograd->room = channels;
  return true;
}

// Each becomes a node of its own, so that LiteRT plans the memory between them.
static Status claim(Context *context, Delegate *delegate) {
  static const Kernel kernel = {
      .open = open_layer, .close = close_layer, .resize = resize_layer, .run = run_layer, .name = "Winograd", .version = 1,
  };
  Winograd *winograd = delegate->state;
  // LiteRT offers the main graph first, and then each branch and loop body, where the numbers mean other nodes.
  if (winograd->main_graph && winograd->main_graph != context) return OK;
  winograd->main_graph = context;
  for (char *at = winograd->nodes, *end;; at = end) {
    int index = (int)strtol(at, &end, 10);
    if (end == at) return OK;
    Layer layer;
    if (!describe(context, index, &layer)) return refuse(context, "An operation does not suit Winograd's method.");
    if (!make_room(winograd, layer.convolution.channels_in)) return refuse(context, "There is no memory to work in.");
    Numbers *nodes = numbers(1, &index);
    Status status = nodes ? context->replace_nodes(context, kernel, nodes, delegate) : FAILED;
    free(nodes);
    if (status != OK) return status;
  }
}

EXPORTED Delegate *tflite_plugin_create_delegate(char **keys, char **values, int count, void (*report)(const char *)) {
  (void)keys, (void)report;
  Winograd *winograd = count == 1 ? calloc(1, sizeof *winograd + strlen(values[0]) + 1) : NULL;
  if (!winograd) return NULL;
  strcpy(winograd->nodes, values[0]);
  winograd->delegate = (Delegate){.state = winograd, .claim = claim, .flags = ALLOWS_DYNAMIC_TENSORS};
  return &winograd->delegate;
}

EXPORTED void tflite_plugin_destroy_delegate(Delegate *delegate) {
  if (!delegate) return;
  scratch_free(((Winograd *)delegate->state)->scratch);
  free(delegate->state);
}
