// The widest registers that the library is compiled for, and memory that suits them.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX2__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));
typedef Vector Unaligned __attribute__((aligned(1), may_alias));
typedef int32_t Integers __attribute__((vector_size(LANES * sizeof(int32_t))));

INLINE Vector load(const void *from) { return *(const Unaligned *)from; }
INLINE void store(void *to, Vector value) { *(Unaligned *)to = value; }
INLINE Vector splat(float value) { return value - (Vector){0}; }

// NaN stays NaN, as in TensorFlow. Compilers do not find the one instruction that does that.
INLINE Vector clamp(Vector value, Vector least, Vector most) {
#if defined(__AVX2__)
  __asm__("vmaxps %0, %1, %0" : "+v"(value) : "v"(least));
  __asm__("vminps %0, %1, %0" : "+v"(value) : "v"(most));
#elif defined(__aarch64__)
  __asm__("fmax %0.4s, %0.4s, %1.4s" : "+w"(value) : "w"(least));
  __asm__("fmin %0.4s, %0.4s, %1.4s" : "+w"(value) : "w"(most));
#else
  for (int lane = 0; lane < LANES; lane++) {
    if (value[lane] < least[lane]) value[lane] = least[lane];
    if (value[lane] > most[lane]) value[lane] = most[lane];
  }
#endif
  return value;
}

#ifdef _WIN32
INLINE float *allocate(size_t floats) { return _aligned_malloc(floats * sizeof(float), 64); }
INLINE void release(void *allocated) { _aligned_free(allocated); }
#else
INLINE float *allocate(size_t floats) { return aligned_alloc(64, (floats * sizeof(float) + 63) / 64 * 64); }
INLINE void release(void *allocated) { free(allocated); }
#endif
