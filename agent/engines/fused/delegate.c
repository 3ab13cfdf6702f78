// A LiteRT delegate that runs blocks of layers as one, and leaves all else to XNNPACK. Each serves one interpreter.
//
// Its two options are, in this order, the number of threads, and the nodes of each block, such as "0 1 2, 3 4 5 6,".
#include "operators.h"

enum { MOST_NODES = 4 };

typedef struct {
  Delegate delegate;
  const Context *main_graph;
  // Shared by the blocks, which run one at a time.
  Pool *pool;
  char blocks[];
} Fuser;

typedef struct {
  Reading reading;
  Pool *pool;
  // Why it cannot run, if so. LiteRT can be told only when it asks for sizes.
  const char *problem;
} Fused;

static const char UNSUITED[] = "Some operations do not suit being fused. int8 needs VNNI, or Arm's dot product.";
// `litert.py` tells a lack of memory from a bad input by the words "to allocate".
static const char NO_MEMORY[] = "There was no memory to allocate for fused convolutions.";

static bool pack(Reading *reading) {
  Block *block = &reading->block;
  if (block->has_expand && !pack_convolution(&block->expand, &reading->expand, block->is_int8)) return false;
  if (block->has_depthwise && !pack_depthwise(&block->depthwise, &reading->depthwise, block->is_int8)) return false;
  return pack_convolution(&block->project, &reading->project, block->is_int8);
}

static void *open_block(Context *context, const Assignment *assignment, size_t length) {
  (void)length;
  Fused *fused = calloc(1, sizeof *fused);
  if (!fused) return NULL;
  fused->pool = ((Fuser *)assignment->delegate->state)->pool;
  bool suits = read_block(context, assignment->nodes, &fused->reading);
  // A tensor between the layers is never written, so nothing else may want one.
  if (!suits || assignment->outputs->count != 1 || assignment->outputs->at[0] != fused->reading.output) {
    fused->problem = UNSUITED;
  } else if (!pack(&fused->reading)) {
    fused->problem = NO_MEMORY;
  }
  return fused;
}

static void close_block(Context *context, void *state) {
  (void)context;
  if (state) block_close(&((Fused *)state)->reading.block);
  free(state);
}

static Status resize_block(Context *context, Node *node) {
  const Fused *fused = node->state;
  if (!fused || fused->problem) return refuse(context, fused ? fused->problem : NO_MEMORY);
  const Reading *reading = &fused->reading;
  const Numbers *in = context->tensors[reading->input].shape;
  int channel_axis = reading->is_dense ? 1 : 3;
  if (in->count != channel_axis + 1 || in->at[channel_axis] != channels_into(&reading->block)) {
    return refuse(context, "A layer was given the wrong number of axes or channels.");
  }
  int sizes[4] = {in->at[0]};
  if (!reading->is_dense) {
    Sides out = block_sides(&reading->block, (Sides){in->at[1], in->at[2]});
    if (out.height < 1 || out.width < 1) return refuse(context, "A picture is too small for a convolution.");
    sizes[1] = out.height;
    sizes[2] = out.width;
  }
  sizes[channel_axis] = reading->block.project.channels_out;
  Numbers *shape = numbers(in->count, sizes);
  return shape ? context->resize_tensor(context, &context->tensors[reading->output], shape) : FAILED;
}

static Status run_block(Context *context, Node *node) {
  const Fused *fused = node->state;
  const Reading *reading = &fused->reading;
  const Tensor *input = &context->tensors[reading->input], *output = &context->tensors[reading->output];
  const int *sizes = input->shape->at;
  if (sizes[0] == 0) return OK;
  int pictures = reading->is_dense ? 1 : sizes[0];
  Sides sides = reading->is_dense ? (Sides){1, sizes[0]} : (Sides){sizes[1], sizes[2]};
  bool ran = block_run(&reading->block, input->values, output->values, pictures, sides, fused->pool);
  return ran ? OK : refuse(context, NO_MEMORY);
}

static Status claim_block(Context *context, Delegate *delegate, int count, const int *places) {
  static const Kernel kernel = {
      .open = open_block, .close = close_block, .resize = resize_block, .run = run_block, .name = "Fused", .version = 1,
  };
  Numbers *nodes = numbers(count, places);
  if (!nodes) return refuse(context, NO_MEMORY);
  Reading reading;
  bool suits = read_block(context, nodes, &reading);
  Status status = suits ? context->replace_nodes(context, kernel, nodes, delegate) : refuse(context, UNSUITED);
  free(nodes);
  return status;
}

// Each block becomes a node of its own, so that LiteRT plans the memory between them.
static Status claim(Context *context, Delegate *delegate) {
  Fuser *fuser = delegate->state;
  // LiteRT offers the main graph first, and then each branch and loop body, where the numbers mean other nodes.
  if (fuser->main_graph && fuser->main_graph != context) return OK;
  fuser->main_graph = context;
  for (char *at = fuser->blocks; *at; at++) {
    int places[MOST_NODES], count = 0;
    while (*at != ',' && count < MOST_NODES) places[count++] = (int)strtol(at, &at, 10);
    if (*at != ',') return refuse(context, UNSUITED);
    if (claim_block(context, delegate, count, places) != OK) return FAILED;
  }
  return OK;
}

EXPORTED Delegate *tflite_plugin_create_delegate(char **keys, char **values, int count, void (*report)(const char *)) {
  (void)keys, (void)report;
  if (count != 2) return NULL;
  int threads = atoi(values[0]);
  const char *blocks = values[1];
  if (threads < 1) return NULL;
  Fuser *fuser = calloc(1, sizeof *fuser + strlen(blocks) + 1);
  if (!fuser) return NULL;
  fuser->pool = pool_open(threads);
  if (!fuser->pool) {
    free(fuser);
    return NULL;
  }
  strcpy(fuser->blocks, blocks);
  fuser->delegate = (Delegate){.state = fuser, .claim = claim, .flags = ALLOWS_DYNAMIC_TENSORS};
  return &fuser->delegate;
}

EXPORTED void tflite_plugin_destroy_delegate(Delegate *delegate) {
  if (!delegate) return;
  pool_close(((Fuser *)delegate->state)->pool);
  free(delegate->state);
}
