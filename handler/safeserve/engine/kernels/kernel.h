// What the kernels share: vectors as wide as the CPU has, AVX2 or AVX-512, and the way in for a compiled model.
#include <immintrin.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512BW__
enum { LANES = 16 };
#define X86(name) _mm512_##name
typedef __m512i Bits;
#else
enum { LANES = 8 };
#define X86(name) _mm256_##name
typedef __m256i Bits;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8") for

// The largest of the lanes, or their sum.
INLINE float across(Floats values, int largest) {
#ifdef __AVX512BW__
  return largest ? _mm512_reduce_max_ps(values) : _mm512_reduce_add_ps(values);
#else
  float found = values[0];
  UNROLLED(int lane = 1; lane < LANES; lane++) found = !largest ? found + values[lane] : values[lane] > found ? values[lane] : found;
  return found;
#endif
}

// A model that AOTInductor compiled calls a kernel through these, without Python. An older torch lacks them.
__attribute__((weak)) int32_t aoti_torch_get_data_ptr(void *, void **), aoti_torch_get_sizes(void *, int64_t **),
    aoti_torch_dtype_float32(void),
    aoti_torch_empty_strided(int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, void **);

static void *data(void *tensor) {
  void *address;
  aoti_torch_get_data_ptr(tensor, &address);
  return address;
}

static const int64_t *sizes(void *tensor) {
  int64_t *found;
  aoti_torch_get_sizes(tensor, &found);
  return found;
}

static int32_t allocate(int64_t rank, const int64_t *shape, void **tensor) {
  int64_t strides[rank];
  for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) strides[axis] = stride;
  return aoti_torch_empty_strided(rank, shape, strides, aoti_torch_dtype_float32(), /* cpu */ 0, -1, tensor);
}
