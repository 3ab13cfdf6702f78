// A LiteRT delegate for an accelerator that is only a file. It runs a model that is one custom operator, as a compiled
// one is, by multiplying the input by the number in that file.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "litert.h"

enum { CUSTOM = 32 };

static float factor;

static Status run(Context *context, Node *node) {
  const Tensor *input = &context->tensors[node->inputs->at[0]], *output = &context->tensors[node->outputs->at[0]];
  const float *from = input->values;
  float *to = output->values;
  for (int at = 0; at < input->shape->at[1]; at++) to[at] = factor * from[at];
  return OK;
}

static Status claim(Context *context, Delegate *delegate) {
  static const Kernel kernel = {.run = run, .name = "Accelerator", .version = 1};
  static const int first_node[] = {1, 0};
  Node *node;
  Kernel *found;
  if (context->find_node(context, 0, &node, &found) != OK || found->operation != CUSTOM) return OK;
  if (strcmp(found->name, "edgetpu-custom-op")) return OK;
  return context->replace_nodes(context, kernel, (const Numbers *)first_node, delegate);
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, int count, void (*report)(const char *)) {
  FILE *device = count == 1 && !strcmp(keys[0], "device") ? fopen(values[0], "r+") : NULL;
  if (!device || fscanf(device, "%f", &factor) != 1) {
    report("no accelerator was found");
    return NULL;
  }
  fclose(device);
  Delegate *delegate = calloc(1, sizeof *delegate);
  *delegate = (Delegate){.claim = claim, .flags = ALLOWS_DYNAMIC_TENSORS};
  return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
