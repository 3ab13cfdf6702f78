// What a delegate needs of LiteRT's C interface. Its wheel has no headers, so the layouts are stated here, in our own
// names. Only the members that we use are named, and most structs that LiteRT allocates end with the last of those.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum { OK, FAILED } Status;
enum { FLOAT32 = 1, CONSTANT = 1, CONV_2D = 3, ALLOWS_DYNAMIC_TENSORS = 1 };
enum { SAME = 1, VALID = 2 };
enum { LINEAR, RELU, RELU_1, RELU_6 };

typedef struct Context Context;
typedef struct Delegate Delegate;

// TfLiteIntArray. LiteRT frees those that it is given with `free`.
typedef struct {
  int count, at[];
} Numbers;

// TfLiteTensor.
typedef struct {
  int type;
  float *values;
  Numbers *shape;
  int32_t unused[2];
  int storage;
  // Tensors lie in an array, so the size matters.
  void *rest[9];
} Tensor;

// TfLiteConvParams.
typedef struct {
  int padding, strides[2], activation, dilations[2];
} ConvOptions;

// TfLiteNode.
typedef struct {
  Numbers *inputs, *outputs, *unused[2];
  void *state, *options;
} Node;

// TfLiteDelegateParams: what a delegate's kernel is opened with.
typedef struct {
  Delegate *delegate;
  Numbers *nodes;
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
