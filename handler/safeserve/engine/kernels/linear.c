// out = x * weight^T + bias, on weights that were laid out once, in float32 or in integers of 16 or 8 bits.
//
// The weights lie in panels of 16 outputs. A step of a panel is 64 bytes: for each output, one float32, two int16 or
// four int8. `depth` is that 1, 2 or 4.
#include <float.h>

#include "kernel.h"

enum {
  PANEL = 16,
  ROWS = 6,  // A tile is ROWS by VECTORS sums. With its weights and an input, it fills the registers.
  VECTORS = LANES / 4,
  COLUMNS = LANES * VECTORS,
  BLOCK_BYTES = LANES * 24 * 1024,  // of inputs, which stay in the L2 cache while every panel passes
  FETCHING_TILES = 8,
};

// A Xeon draws more from memory when a tile prefetches its own weights, AHEAD steps on, and reads them in several
// STREAMS. AMD's cores then draw a third less. Only they have SSE4A.
#ifdef __SSE4A__
enum { AHEAD = 0, STREAMS = 1 };
#else
enum { AHEAD = 32, STREAMS = 2 };
#endif

typedef uint32_t __attribute__((may_alias)) Step;

typedef struct {
  float step, low;  // an input is low + step * its integer
} Grid;

typedef struct {
  const Step *x;       // [m, steps]
  const Step *weight;  // [panels, steps, PANEL]. Like the next line's, it is padded to whole tiles.
  const float *bias, *scales, *totals;  // totals: of each output's weights
  const Grid *grids;
  float *out;
  int64_t n, steps, depth;
} Matmul;

INLINE Words add_products(Words sum, Bits x, Bits w, int depth) {
  if (depth == 1) return (Words)X86(fmadd_ps)((Floats)x, (Floats)w, (Floats)sum);
#ifdef __AVX512VNNI__
  return (Words)(depth == 2 ? X86(dpwssd_epi32)((Bits)sum, x, w) : X86(dpbusd_epi32)((Bits)sum, x, w));
#else
  return sum + (Words)(depth == 2 ? X86(madd_epi16)(x, w) : X86(madd_epi16)(X86(maddubs_epi16)(x, w), X86(set1_epi16)(1)));
#endif
}

INLINE void store_rounded(Floats values, void *target, int depth) {
  const Bits levels = X86(cvtps_epi32)(values);
#ifdef __AVX512BW__
  if (depth == 2) _mm256_storeu_si256(target, _mm512_cvtepi32_epi16(levels));
  else _mm_storeu_si128(target, _mm512_cvtepi32_epi8(levels));
#else
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(levels), _mm256_extracti128_si256(levels, 1));
  if (depth == 2) _mm_storeu_si128(target, shorts);
  else _mm_storel_epi64(target, _mm_packus_epi16(shorts, shorts));
#endif
}

// A row is scaled to a length of 32,767, and an output's weights to 65,000 at most. A dot product cannot exceed the
// product of the lengths, so it fits in 32 bits. A NaN reaches the output through the step.
static Grid round_to_16(const float *x, int64_t k, Step *rounded) {
  Floats squares[2] = {0};
  for (int64_t i = 0; i < k; i += LANES) {
    Floats some = *(const Floats *)(x + i), total = squares[1] + some * some;
    squares[1] = squares[0], squares[0] = total;  // two sums by turns, so that neither waits for itself
  }
  const float step = __builtin_sqrtf(across(squares[0] + squares[1], 0) + 1e-30f) / 32767, inverse = 1 / step;
  for (int64_t i = 0; i < k; i += LANES) {
    store_rounded(*(const Floats *)(x + i) * inverse, rounded + i / 2, 2);
  }
  return (Grid){step, 0};
}

// A row's range is cut into 255 steps. A NaN reaches the output through the low end.
static Grid round_to_8(const float *x, int64_t k, Step *rounded) {
  Floats highs = X86(set1_ps)(-FLT_MAX), negated = highs, zeros = {0};
  for (int64_t i = 0; i < k; i += LANES) {
    Floats some = *(const Floats *)(x + i);
    highs = X86(max_ps)(highs, some), negated = X86(max_ps)(negated, -some), zeros += some * 0;
  }
  const float low = across(zeros, 0) - across(negated, 1), step = (across(highs, 1) - low + 1e-30f) / 255, inverse = 1 / step;
  for (int64_t i = 0; i < k; i += LANES) {
    store_rounded((*(const Floats *)(x + i) - low) * inverse, rounded + i / 4, 4);
  }
  return (Grid){step, low};
}

INLINE void add_step(Words sums[ROWS][VECTORS], const Step *x, const Step *weight, int64_t steps, int rows, int depth) {
  Words w[VECTORS];
  UNROLLED(int v = 0; v < VECTORS; v++) {
    const Step *at = weight + v * LANES / PANEL * PANEL * steps + v * LANES % PANEL;
    if (AHEAD && v * LANES % PANEL == 0) __builtin_prefetch(at + AHEAD * PANEL);
    w[v] = *(const Words *)at;
  }
  UNROLLED(int r = 0; r < rows; r++) UNROLLED(int v = 0; v < VECTORS; v++) {
    Words sum = add_products(sums[r][v], X86(set1_epi32)(x[r * steps]), (Bits)w[v], depth);
    __asm__("" : "+v"(sum));  // Otherwise gcc makes all the products first, and spills the sums.
    sums[r][v] = sum;
  }
}

// `next` is a part of the following strip's weights. It is fetched meanwhile, `pace` bytes for each step.
INLINE void tile(const Matmul *p, int64_t row, int64_t column, const char *next, int64_t pace, int rows, int depth) {
  const int64_t steps = p->steps;
  const Step *x = p->x + row * steps, *weight = p->weight + column * steps;
  Words sums[ROWS][VECTORS] = {0};
  const int parts = rows <= 4 ? STREAMS : 1;  // Only few rows wait for memory.
  for (int64_t step = 0; step < steps / parts; step++) UNROLLED(int part = 0; part < parts; part++) {
    const int64_t at = step + part * (steps / parts);
    __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + pace / 2, 0, 2), next += pace;
    add_step(sums, x + at, weight + at * PANEL, steps, rows, depth);
  }
  UNROLLED(int r = 0; r < rows; r++) {
    float *out = p->out + (row + r) * p->n + column, edge[COLUMNS];
    Floats *target = (Floats *)(column + COLUMNS <= p->n ? out : edge);
    UNROLLED(int v = 0; v < VECTORS; v++) {
      Floats value = ((const Floats *)(p->bias + column))[v];
      if (depth == 4) value += ((const Floats *)(p->totals + column))[v] * p->grids[row + r].low;
      if (depth == 1) value += (Floats)sums[r][v];
      else value += X86(cvtepi32_ps)((Bits)sums[r][v]) * ((const Floats *)(p->scales + column))[v] * p->grids[row + r].step;
      target[v] = value;
    }
    if (column + COLUMNS > p->n) memcpy(out, edge, (p->n - column) * sizeof(float));
  }
}

// Each count of rows gets code of its own, so that its sums stay in registers.
#define TILE(rows, depth) tile(p, row, column, next, pace, rows, depth)
#define CASE(rows) case rows: p->depth == 1 ? TILE(rows, 1) : p->depth == 2 ? TILE(rows, 2) : TILE(rows, 4); break;

static void strip(const Matmul *p, int64_t row, int64_t end, int64_t column) {
  // The tiles share the fetching evenly, so that memory is busy for as long as the core is.
  const int64_t tiles = (end - row - 1) / ROWS + 1, sharing = tiles < FETCHING_TILES ? tiles : FETCHING_TILES;
  const int64_t pace = (COLUMNS * sizeof(Step) - 1) / sharing + 1;
  for (int64_t turn = 0; row < end; turn++) {
    int64_t left = end - row, rows = left <= ROWS ? left : left < 2 * ROWS ? (left + 1) / 2 : ROWS;
    const char *next = (const char *)(p->weight + (column + COLUMNS) * p->steps) + (turn < sharing) * turn * pace * p->steps;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
    row += rows;
  }
}

// k is a multiple of 16, and `columns` holds the bias, the scales and the totals, each `padded` long.
// Returns nonzero if memory ran out.
int safeserve_linear(const float *x, const void *weight, const float *columns, float *out, int64_t m, int64_t n,
                     int64_t padded, int64_t k, int64_t depth, int64_t threads) {
  if (!m) return 0;
  const int64_t steps = k / depth, coarse = depth > 1 ? m : 0;
  Step *rounded = malloc(coarse * (steps * sizeof(Step) + sizeof(Grid)) + 1);
  if (!rounded) return 1;
  Grid *grids = (Grid *)(rounded + coarse * steps);
  const Matmul p = {coarse ? rounded : (const Step *)x, weight, columns, columns + padded, columns + 2 * padded, grids, out, n, steps, depth};
  const int64_t blocks = m * steps * sizeof(Step) / BLOCK_BYTES + 1, block = ((m - 1) / blocks / ROWS + 1) * ROWS;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t row = 0; row < coarse; row++)
      grids[row] = (depth == 2 ? round_to_16 : round_to_8)(x + row * k, k, rounded + row * steps);
#pragma omp for collapse(2) nowait
    for (int64_t row = 0; row < m; row += block)
      for (int64_t column = 0; column < n; column += COLUMNS) strip(&p, row, row + block < m ? row + block : m, column);
  }
  free(rounded);
  return 0;
}

int32_t aoti_torch_cpu_panel_linear(void *x, void *weight, void *columns, int64_t n, int64_t depth, void **out) {
  const int64_t m = sizes(x)[0], k = sizes(x)[1], shape[] = {m, n};
  return allocate(2, shape, out) || safeserve_linear(data(x), data(weight), data(columns), data(*out), m, n,
                                                     sizes(columns)[1], k, depth, omp_get_max_threads());
}
