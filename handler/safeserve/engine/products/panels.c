// out = x * weight^T + bias for AVX2, on weights that were laid out once, in float32 or in 16-bit integers.
//
// The weights lie in panels of 16 outputs. A step of a panel is 64 bytes: for each output, one float32 or two int16.
#include <immintrin.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
  PANEL = 16,
  ROWS = 6,                  // 12 sums, 2 weights, an input and a product fill the 16 registers
  BLOCK_BYTES = 192 * 1024,  // of inputs, which stay in the L2 cache while every panel passes
  AHEAD = 64,                // vectors of weights to prefetch
};

typedef uint32_t Sums __attribute__((vector_size(32)));
typedef uint32_t __attribute__((may_alias)) Step;

typedef struct {
  const Step *x;  // [m, steps]
  const __m256i *weight;
  const float *row_scales, *scales, *bias;  // the last two are padded to whole panels
  float *out;
  int64_t n, steps;
} Product;

// A row is scaled to a length of 32,767, and an output's weights to 65,000 at most. A dot product cannot exceed the
// product of the lengths, so it fits in 32 bits. Returns the scale, through which a NaN reaches the output.
static float round_row(const float *x, int64_t k, Step *rounded) {
  __m256 low = {0}, high = {0};
  for (int64_t i = 0; i < k; i += 16) {
    __m256 a = _mm256_loadu_ps(x + i), b = _mm256_loadu_ps(x + i + 8);
    low += a * a, high += b * b;
  }
  float squares = 1e-30f;
  for (int lane = 0; lane < 8; lane++) squares += low[lane] + high[lane];
  float scale = __builtin_sqrtf(squares) / 32767, inverse = 1 / scale;
  for (int64_t i = 0; i < k; i += 16) {
    __m256i a = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i) * inverse);
    __m256i b = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i + 8) * inverse);
    _mm256_storeu_si256((__m256i *)(rounded + i / 2), _mm256_permute4x64_epi64(_mm256_packs_epi32(a, b), 0xD8));
  }
  return scale;
}

static inline __attribute__((always_inline)) void tile(const Product *p, int64_t row, int64_t column, int rows, int whole) {
  const int64_t steps = p->steps;
  const Step *x = p->x + row * steps;
  const __m256i *weight = p->weight + column / 8 * steps;
  Sums sums[ROWS][2] = {0};
  for (int64_t step = 0; step < steps; step++, weight += 2) {
    __builtin_prefetch(weight + AHEAD);
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
      __m256i input = _mm256_set1_epi32(x[r * steps + step]);
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        __m256i w = _mm256_loadu_si256(weight + half);
        Sums sum = whole ? sums[r][half] + (Sums)_mm256_madd_epi16(input, w)
                         : (Sums)_mm256_fmadd_ps((__m256)input, (__m256)w, (__m256)sums[r][half]);
        __asm__("" : "+x"(sum));  // Otherwise gcc makes all the products first, and spills the sums.
        sums[r][half] = sum;
      }
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < rows; r++) {
    __m256 values[2];
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      __m256 value = (__m256)sums[r][half];
      if (whole) value = _mm256_cvtepi32_ps((__m256i)value) * _mm256_loadu_ps(p->scales + column + 8 * half) * p->row_scales[row + r];
      values[half] = value + _mm256_loadu_ps(p->bias + column + 8 * half);
    }
    float *out = p->out + (row + r) * p->n + column;
    if (column + PANEL <= p->n) {
      _mm256_storeu_ps(out, values[0]), _mm256_storeu_ps(out + 8, values[1]);
    } else {
      memcpy(out, values, (p->n - column) * sizeof(float));
    }
  }
}

// Each count of rows gets code of its own, so that its sums stay in registers.
#define CASE(rows) case rows: p->row_scales ? tile(p, row, column, rows, 1) : tile(p, row, column, rows, 0); break;

static void panel(const Product *p, int64_t row, int64_t end, int64_t column) {
  while (row < end) {
    int64_t left = end - row, rows = left <= ROWS ? left : left < 2 * ROWS ? (left + 1) / 2 : ROWS;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
    row += rows;
  }
}

// k is a multiple of 16. `whole` says that the weights are int16. Returns nonzero if memory ran out.
int safeserve_linear(const float *x, const void *weight, const float *scales, const float *bias, float *out,
                     int64_t m, int64_t n, int64_t k, int64_t whole, int64_t threads) {
  if (!m) return 0;
  const int64_t steps = whole ? k / 2 : k;
  Step *rounded = whole ? malloc(m * (steps + 1) * sizeof(Step)) : NULL;
  if (whole && !rounded) return 1;
  float *row_scales = whole ? (float *)(rounded + m * steps) : NULL;
  const Product p = {whole ? rounded : (const Step *)x, weight, row_scales, scales, bias, out, n, steps};
  const int64_t blocks = m * steps * sizeof(Step) / BLOCK_BYTES + 1, block = ((m - 1) / blocks / ROWS + 1) * ROWS;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t row = 0; row < (whole ? m : 0); row++) row_scales[row] = round_row(x + row * k, k, rounded + row * steps);
#pragma omp for collapse(2) nowait
    for (int64_t row = 0; row < m; row += block)
      for (int64_t column = 0; column < n; column += PANEL) panel(&p, row, row + block < m ? row + block : m, column);
  }
  free(rounded);
  return 0;
}

// How a model that AOTInductor compiled calls the above, without Python. A torch without AOTInductor lacks these.
__attribute__((weak)) int32_t aoti_torch_get_data_ptr(void *, void **), aoti_torch_get_sizes(void *, int64_t **),
    aoti_torch_dtype_float32(void),
    aoti_torch_empty_strided(int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, void **);

static void *data(void *tensor) {
  void *address;
  aoti_torch_get_data_ptr(tensor, &address);
  return address;
}

int32_t aoti_torch_cpu_panel_linear(void *x, void *weight, void *scales, void *bias, int64_t n, int64_t whole, void **out) {
  int64_t *given;
  aoti_torch_get_sizes(x, &given);
  const int64_t sizes[] = {given[0], n}, strides[] = {n, 1}, cpu = 0;
  return aoti_torch_empty_strided(2, sizes, strides, aoti_torch_dtype_float32(), cpu, -1, out) ||
         safeserve_linear(data(x), data(weight), data(scales), data(bias), data(*out), given[0], n, given[1], whole,
                          omp_get_max_threads());
}
