// out = x * weight^T + bias, on weights that were laid out once, in float32 or in 16-bit integers.
//
// The weights lie in panels of 16 outputs. A step of a panel is 64 bytes: for each output, one float32 or two int16.
#include "kernel.h"

enum {
  PANEL = 16,
  ROWS = 6,  // A tile is ROWS by VECTORS sums. With its weights and an input, it fills the registers.
  VECTORS = LANES / 4,
  COLUMNS = LANES * VECTORS,
  BLOCK_BYTES = LANES * 24 * 1024,  // of inputs, which stay in the L2 cache while every panel passes
  AHEAD = 32,                       // steps of weights to prefetch
};

typedef uint32_t __attribute__((may_alias)) Step;

typedef struct {
  const Step *x;       // [m, steps]
  const Step *weight;  // [panels, steps, PANEL]. Like the scales and the bias, it is padded to whole tiles.
  const float *row_scales, *scales, *bias;
  float *out;
  int64_t n, steps;
} Product;

INLINE Words add_pairs(Words sum, Words a, Words b) {
#ifdef __AVX512VNNI__
  return (Words)X86(dpwssd_epi32)((Bits)sum, (Bits)a, (Bits)b);
#else
  return sum + (Words)X86(madd_epi16)((Bits)a, (Bits)b);
#endif
}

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

// `next` is memory that a later tile will read. It is fetched meanwhile, a line at each step.
INLINE void tile(const Product *p, int64_t row, int64_t column, const Step *next, int rows, int whole) {
  const int64_t steps = p->steps;
  const Step *x = p->x + row * steps, *weight = p->weight + column * steps;
  Words sums[ROWS][VECTORS] = {0};
  for (int64_t step = 0; step < steps; step++, weight += PANEL) {
    Words w[VECTORS];
    UNROLLED(int v = 0; v < VECTORS; v++) {
      const Step *at = weight + v * LANES / PANEL * PANEL * steps + v * LANES % PANEL;
      if (v * LANES % PANEL == 0) __builtin_prefetch(at + AHEAD * PANEL);
      w[v] = *(const Words *)at;
    }
    __builtin_prefetch(next + step * PANEL, 0, 2);
    UNROLLED(int r = 0; r < rows; r++) {
      Words input = (Words)X86(set1_epi32)(x[r * steps + step]);
      UNROLLED(int v = 0; v < VECTORS; v++) {
        Words sum = sums[r][v];
        sum = whole ? add_pairs(sum, input, w[v]) : (Words)X86(fmadd_ps)((Floats)input, (Floats)w[v], (Floats)sum);
        __asm__("" : "+v"(sum));  // Otherwise gcc makes all the products first, and spills the sums.
        sums[r][v] = sum;
      }
    }
  }
  UNROLLED(int r = 0; r < rows; r++) {
    float *out = p->out + (row + r) * p->n + column, edge[COLUMNS];
    Floats *target = (Floats *)(column + COLUMNS <= p->n ? out : edge);
    UNROLLED(int v = 0; v < VECTORS; v++) {
      Floats value = (Floats)sums[r][v];
      if (whole) value = X86(cvtepi32_ps)((Bits)value) * ((const Floats *)(p->scales + column))[v] * p->row_scales[row + r];
      target[v] = value + ((const Floats *)(p->bias + column))[v];
    }
    if (column + COLUMNS > p->n) memcpy(out, edge, (p->n - column) * sizeof(float));
  }
}

// Each count of rows gets code of its own, so that its sums stay in registers.
#define CASE(rows) case rows: p->row_scales ? tile(p, row, column, next, rows, 1) : tile(p, row, column, next, rows, 0); break;

static void strip(const Product *p, int64_t row, int64_t end, int64_t column) {
  for (int64_t turn = 0; row < end; turn++) {
    int64_t left = end - row, rows = left <= ROWS ? left : left < 2 * ROWS ? (left + 1) / 2 : ROWS;
    // The first tile waits for its own weights. The next few fetch the following strip's, a panel each.
    const Step *next = p->weight + (column + (turn && turn <= COLUMNS / PANEL ? COLUMNS + (turn - 1) * PANEL : 0)) * p->steps;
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
      for (int64_t column = 0; column < n; column += COLUMNS) strip(&p, row, row + block < m ? row + block : m, column);
  }
  free(rounded);
  return 0;
}

int32_t aoti_torch_cpu_panel_linear(void *x, void *weight, void *scales, void *bias, int64_t n, int64_t whole, void **out) {
  const int64_t m = sizes(x)[0], k = sizes(x)[1], shape[] = {m, n};
  return allocate(2, shape, out) ||
         safeserve_linear(data(x), data(weight), data(scales), data(bias), data(*out), m, n, k, whole, omp_get_max_threads());
}
