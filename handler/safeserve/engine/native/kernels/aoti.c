// How a model that AOTInductor compiled calls the kernels, without Python. Only torch's build of them has this.
#ifdef _OPENMP
#include <omp.h>

#include "kernel.h"

// An older torch lacks these.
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

int32_t aoti_torch_cpu_panel_linear(void *x, void *weight, void *columns, int64_t n, int64_t depth, void **out) {
  const int64_t m = sizes(x)[0], k = sizes(x)[1], shape[] = {m, n};
  return allocate(2, shape, out) || safeserve_linear(data(x), data(weight), data(columns), NULL, data(*out), m, n, k, depth,
                                                     NO_ACTIVATION, omp_get_max_threads());
}

int32_t aoti_torch_cpu_masked_attention(void *query, void *key, void *value, void *mask, double scale, void **out) {
  const int64_t *shape = sizes(query);
  return allocate(4, shape, out) ||
         safeserve_masked_attention(data(query), data(key), data(value), data(mask), data(*out), shape[0], shape[1],
                                    shape[2], shape[3], scale, omp_get_max_threads());
}
#endif
