// What a delegate needs of LiteRT's C interface. Its wheel has no headers, so the layouts are stated here, in our own
// names. Only the members that we use are named, and most structs that LiteRT allocates end with the last of those.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED __attribute__((visibility("default")))
#endif

typedef enum { OK, FAILED } Status;
enum { CONSTANT = 1, AFFINE = 1, ALLOWS_DYNAMIC_TENSORS = 1 };
enum { FLOAT32 = 1, INT32 = 2, INT8 = 9 };
enum { ADD = 0, CONV_2D = 3, DEPTHWISE_CONV_2D = 4, FULLY_CONNECTED = 9 };
enum { SAME = 1, VALID = 2 };
enum { LINEAR, RELU, RELU_1, RELU_6 };

typedef struct Context Context;
typedef struct Delegate Delegate;

// TfLiteIntArray. LiteRT frees those that it is given with `free`.
typedef struct {
  int count, at[];
} Numbers;

// TfLiteFloatArray.
typedef struct {
  int count;
  float at[];
} Reals;

// TfLiteAffineQuantization. It has one scale and zero point, or one for each place along `axis`.
typedef struct {
  Reals *scales;
  Numbers *zeros;
  int32_t axis;
} Affine;

// TfLiteTensor.
typedef struct {
  int type;
  void *values;
  Numbers *shape;
  int32_t unused_0[2];
  int storage;
  void *unused_1[5];
  int quantization;
  const Affine *affine;
  void *sparsity;
  // Tensors lie in an array, so the size matters.
  void *rest;
} Tensor;

// TfLiteConvParams.
typedef struct {
  int padding, strides[2], activation, dilations[2];
} ConvOptions;

// TfLiteDepthwiseConvParams.
typedef struct {
  int padding, strides[2], multiplier, activation, dilations[2];
} DepthwiseOptions;

// TfLiteFullyConnectedParams.
typedef struct {
  int activation, weights_format;
} DenseOptions;

// TfLiteAddParams.
typedef struct {
  int activation;
} AddOptions;

// TfLiteNode.
typedef struct {
  Numbers *inputs, *outputs, *unused[2];
  void *state, *options;
} Node;

// TfLiteDelegateParams: what a delegate's kernel is opened with.
typedef struct {
  Delegate *delegate;
  Numbers *nodes, *inputs, *outputs;
} Assignment;

// TfLiteRegistration. It is passed by value, so it has spare zeros for members that LiteRT may add.
typedef struct {
  void *(*open)(Context *, const Assignment *, size_t);
  void (*close)(Context *, void *state);
  Status (*resize)(Context *, Node *);
  Status (*run)(Context *, Node *);
  void *unused;
  int32_t operation;
  const char *name;
  int version;
  void *spare[16];
} Kernel;

// TfLiteContext.
struct Context {
  void *unused_0[2];
  Tensor *tensors;
  void *unused_1;
  Status (*resize_tensor)(Context *, Tensor *, Numbers *shape);
  void (*report)(Context *, const char *format, ...);
  void *unused_2;
  Status (*find_node)(Context *, int index, Node **, Kernel **);
  Status (*replace_nodes)(Context *, Kernel, const Numbers *nodes, Delegate *);
};

// TfLiteDelegate.
struct Delegate {
  void *state;
  Status (*claim)(Context *, Delegate *);
  void *unused[3];
  int64_t flags;
  void *spare[16];
};

// NULL if memory is short.
static inline Numbers *numbers(int count, const int *values) {
  Numbers *made = malloc(sizeof *made + count * sizeof *values);
  if (made) {
    made->count = count;
    memcpy(made->at, values, count * sizeof *values);
  }
  return made;
}

static inline Status refuse(Context *context, const char *why) {
  context->report(context, "%s", why);
  return FAILED;
}

// The range to which an activation clamps, for those up to RELU_6.
static inline float least_of(int activation) { return (float[]){-INFINITY, 0, -1, 0}[activation]; }
static inline float most_of(int activation) { return (float[]){INFINITY, INFINITY, 1, 6}[activation]; }
