// out = activation(x * weight^T + bias) * times, on weights that were laid out once, in float32, int16 or int8.
//
// The weights lie in panels of 16 outputs. A step of a panel is 64 bytes: for each output, one float32, two int16 or
// four int8. `depth` is that 1, 2 or 4.
#include "kernel.h"

enum {
  PANEL = 16,
  ROWS = 6,  // A tile is ROWS by VECTORS sums. With its weights and an input, it fills the registers.
  VECTORS = LANES == 8 ? 2 : 4,  // AVX2 has half as many registers as the others.
  COLUMNS = LANES * VECTORS,
  BLOCK_BYTES = LANES * 24 * 1024,  // of inputs, which stay in the L2 cache while every panel passes
  STEPS_AT_ONCE = LANES == 8 ? 2 : 1,  // AVX2's steps are so short that the loop's own instructions count.
  GROUP = 128,  // inputs that share a scale in int16, as in panels.py
  LONGEST_GROUP = 46000,  // as in panels.py. Its square fits in 32 bits.
  LARGEST_SHORT = 16383,  // as in panels.py. Twice that fits in 16 bits, which winograd.h needs.
  FETCHING_TILES = 8,
  WIDEST_TILE = 64,
  FEW_NUMBERS = 16384,  // Sharing the rounding of fewer costs more than it saves.
};

// A Xeon draws more from memory when a tile prefetches its own weights, AHEAD steps on, and reads them in several
// STREAMS. AMD's cores then draw a third less. Only they have SSE4A.
#if defined(__SSE4A__) || defined(__aarch64__)
enum { AHEAD = 0, STREAMS = 1 };
#else
enum { AHEAD = 32, STREAMS = 2 };
#endif

typedef uint32_t __attribute__((may_alias)) Step;

typedef struct {
  float step, low;        // an input is low + step * its integer
  uint32_t own_products;  // for winograd.h
} Grid;

typedef struct {
  const float *inputs;                  // [m, k]
  const float *times;                   // NULL, or [m, n]
  const float *balance;                 // NULL, or a gain and a shift for each input, which int8 applies before it rotates
  Step *x;                              // [m, steps]: the inputs, or their integers
  Grid *grids;                          // [m, groups]
  const Step *weight;                   // [panels, steps, PANEL]. Like the next line's, it is padded to whole tiles.
  const float *bias, *scales, *totals;  // totals: of each output's weights
  float *out;
  int64_t m, n, steps, groups, depth, activation;
  int64_t block;  // rows
  int in_variant;   // bytes.h or winograd.h does the products
} Matmul;

#ifdef __aarch64__
enum { LOWEST_LEVEL = -128 };  // NEON multiplies signed bytes by signed ones.

INLINE Words in_every_lane(const Step *step) { return vld1q_dup_u32(step); }

INLINE Words add_products(Words sum, Words x, Words w, int depth) {
  if (depth == 1) return (Words)multiply_add((Floats)x, (Floats)w, (Floats)sum);
  if (depth == 4) return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)w);
  const int16x8_t a = (int16x8_t)x, b = (int16x8_t)w;
  return sum + (Words)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

INLINE void store_rounded(Floats values, Step *target, int depth) {
  const int16x4_t shorts = vqmovn_s32(vcvtnq_s32_f32(values));
  if (depth == 2) vst1_s16((int16_t *)target, shorts);
  else *target = ((uint32x2_t)vqmovn_s16(vcombine_s16(shorts, shorts)))[0];
}
#else
enum { LOWEST_LEVEL = 0 };

// At 256 bits, VNNI's instructions have an encoding of their own, for the CPUs that lack AVX-512.
#if defined(__AVX512VNNI__)
#define VNNI ""
#elif defined(__AVXVNNI__)
#define VNNI "%{vex%} "
#endif

// A tile needs nearly every register. From intrinsics, compilers reorder the products and spill the sums.
INLINE Words in_every_lane(const Step *step) {
  Words x;
  __asm__ volatile("vpbroadcastd %1, %0" : "=v"(x) : "m"(*step));
  return x;
}

INLINE Words add_products(Words sum, Words x, Words w, int depth) {
  if (depth == 1) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#ifdef VNNI
  if (depth == 2) __asm__ volatile(VNNI "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  if (depth == 4) __asm__ volatile(VNNI "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#else
  static const uint32_t ones[LANES] = {[0 ... LANES - 1] = 0x10001};
  Bits products;
  if (depth == 2) __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(x), "v"(w));
  if (depth == 4)
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products) : "v"(x), "v"(w), "m"(ones));
#endif
  return sum;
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
#endif

// A group of inputs is scaled to a length of LONGEST_GROUP at most, and so are the weights that it meets. A dot product
// cannot exceed the product of the lengths, so it fits in 32 bits. A NaN reaches the output through the step.
INLINE Grid round_to_16(const float *x, int64_t k, Step *rounded) {
  Floats sums[2] = {0}, peaks = {0};
  for (int64_t i = 0; i < k; i += LANES) {
    const Floats some = *(const Floats *)(x + i), squares = some * some, total = sums[1] + squares;
    sums[1] = sums[0], sums[0] = total;  // two sums by turns, so that neither waits for itself
    peaks = larger(peaks, squares);
  }
  const float stretch = (float)LONGEST_GROUP / LARGEST_SHORT, peak = across(peaks, 1) * (stretch * stretch);
  const float sum = across(sums[0] + sums[1], 0) + 1e-30f;
  const float step = __builtin_sqrtf(peak > sum ? peak : sum) / LONGEST_GROUP, inverse = 1 / step;
  for (int64_t i = 0; i < k; i += LANES) store_rounded(*(const Floats *)(x + i) * inverse, rounded + i / 2, 2);
  return (Grid){step, 0};
}

INLINE Floats balanced(const float *x, const float *balance, int64_t k, int64_t i) {
  const Floats some = *(const Floats *)(x + i);
  if (!balance) return some;
  return some * *(const Floats *)(balance + i) + *(const Floats *)(balance + k + i);
}

// Multiplies `size` balanced inputs from `first` on by a Hadamard matrix, which spreads an outlier over all of them.
INLINE void rotate_block(const float *x, const float *balance, int64_t k, int64_t first, float *out, int size) {
  static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Floats some[GROUP / LANES];
  UNROLLED(int v = 0; v < size / LANES; v++) {
    some[v] = balanced(x, balance, k, first + v * LANES);
    UNROLLED(int distance = 1; distance < LANES; distance *= 2) {
      const Integers upper = (*(const Integers *)lanes & distance) != 0;  // -1 or 0
      some[v] = multiply_add(some[v], __builtin_convertvector(upper | 1, Floats), swapped(some[v], distance));
    }
  }
  UNROLLED(int distance = 1; distance < size / LANES; distance *= 2) UNROLLED(int v = 0; v < size / LANES; v++) {
    if (v & distance) continue;
    const Floats lower = some[v], upper = some[v + distance];
    some[v] = lower + upper, some[v + distance] = lower - upper;
  }
  UNROLLED(int v = 0; v < size / LANES; v++) ((Floats *)(out + first))[v] = some[v];
}

// A row is rotated in the largest blocks that divide it, and its range is cut into 255 steps. A NaN reaches the output
// through the low end.
static Grid round_to_8(const float *x, const float *balance, int64_t k, Step *rounded) {
  float rotated[k];
  if (k % 128 == 0) for (int64_t i = 0; i < k; i += 128) rotate_block(x, balance, k, i, rotated, 128);
  else if (k % 64 == 0) for (int64_t i = 0; i < k; i += 64) rotate_block(x, balance, k, i, rotated, 64);
  else for (int64_t i = 0; i < k; i += 16) rotate_block(x, balance, k, i, rotated, 16);
  Floats highs = repeated(-FLT_MAX), lows = repeated(FLT_MAX);
  for (int64_t i = 0; i < k; i += LANES) {
    const Floats some = *(const Floats *)(rotated + i);
    highs = larger(highs, some), lows = smaller(lows, some);
  }
  float zero = 0;
  for (int64_t i = 0; i < k; i += 16) zero += rotated[i] * 0;  // The rotation has spread a NaN over its block.
  const float low = zero - across(-lows, 1), step = (across(highs, 1) - low + 1e-30f) / 255, inverse = 1 / step;
  for (int64_t i = 0; i < k; i += LANES)
    store_rounded((*(const Floats *)(rotated + i) - low) * inverse + (float)LOWEST_LEVEL, rounded + i / 4, 4);
  return (Grid){step, low - LOWEST_LEVEL * step};
}

// To within 1e-6. The normal distribution's tail beyond |x| is 2 to the power of a polynomial.
INLINE Floats gelu(Floats x) {
  const Floats size = smaller(repeated(8), (Floats)((Words)x & 0x7fffffff));
  const Floats series = (((size * -0.00048811763f + 0.00719880659f) * size - 0.0521468018f) * size - 0.459595716f) * size;
  return larger((Floats){0}, x) - size * power_of_two((series - 1.15100057f) * size - 1);
}

INLINE Floats activated(Floats x, int64_t activation) {
  if (activation == NO_ACTIVATION) return x;
  if (activation == GELU) return gelu(x);
  // The other two are x times a sigmoid, here with powers of 2.
  const Floats exponent = activation == SILU ? x * -1.44269504f : x * (-2.30220819f - 0.102943240f * x * x);
  return x / (1 + power_of_two(larger(repeated(-60), smaller(repeated(60), exponent))));
}

INLINE void add_step(Words sums[ROWS][VECTORS], const Step *x[ROWS], int64_t step, const Step *weight, int64_t steps, int rows,
                     int depth) {
  Words w[VECTORS];
  UNROLLED(int v = 0; v < VECTORS; v++) {
    const Step *at = weight + step * PANEL + v * LANES / PANEL * PANEL * steps + v * LANES % PANEL;
    if (AHEAD && v * LANES % PANEL == 0) __builtin_prefetch(at + AHEAD * PANEL);
    w[v] = *(const Words *)at;
  }
  UNROLLED(int r = 0; r < rows; r++) {
    const Words inputs = in_every_lane(x[r] + step);
    UNROLLED(int v = 0; v < VECTORS; v++) sums[r][v] = add_products(sums[r][v], inputs, w[v], depth);
  }
}

INLINE Floats add_sum(Floats total, Words sum, Grid grid) {
  return multiply_add(__builtin_convertvector((Integers)sum, Floats), repeated(grid.step), total);
}

INLINE void write_row(const Matmul *p, int64_t row, int64_t column, const volatile Floats totals[VECTORS], int depth) {
  float *out = p->out + row * p->n + column, edge[COLUMNS];
  Floats *target = (Floats *)(column + COLUMNS <= p->n ? out : edge);
  UNROLLED(int v = 0; v < VECTORS; v++) {
    Floats value = ((const Floats *)(p->bias + column))[v];
    if (depth == 4) value = multiply_add(((const Floats *)(p->totals + column))[v], repeated(p->grids[row].low), value);
    target[v] = multiply_add(totals[v], ((const Floats *)(p->scales + column))[v], value);
  }
  if (column + COLUMNS > p->n) memcpy(out, edge, (p->n - column) * sizeof(float));
}

// `next` is a part of the following strip's weights. It is fetched meanwhile, `pace` bytes for each step.
INLINE void tile(const Matmul *p, int64_t row, int64_t column, const char *next, int64_t pace, int rows, int depth) {
  const int64_t steps = p->steps;
  const Step *x[ROWS], *weight = p->weight + column * steps;
  UNROLLED(int r = 0; r < rows; r++) {
    x[r] = p->x + (row + r) * steps;
    __asm__("" : "+r"(x[r]));  // Otherwise clang works each row's address out from the one before, at every step.
  }
  const Grid *grids = p->grids + row * p->groups;
  const int parts = rows <= 4 && depth != 2 ? STREAMS : 1;  // Only few rows wait for memory.
  const int64_t each_part = steps / parts, group = depth == 2 ? GROUP / 2 : each_part;
  volatile Floats totals[ROWS][VECTORS];  // The registers are for the sums.
  UNROLLED(int r = 0; r < rows; r++) UNROLLED(int v = 0; v < VECTORS; v++) totals[r][v] = (Floats){0};
  for (int64_t first = 0; first < each_part; first += group, grids++) {
    Words sums[ROWS][VECTORS];
    UNROLLED(int r = 0; r < rows; r++) UNROLLED(int v = 0; v < VECTORS; v++) sums[r][v] = (Words){0};
    int64_t step = first, end = least(first + group, each_part);
    do {
      UNROLLED(int part = 0; part < parts; part++) {
        const int64_t at = step + part * each_part;
        __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + STEPS_AT_ONCE * pace / 2, 0, 2), next += STEPS_AT_ONCE * pace;
        UNROLLED(int i = 0; i < STEPS_AT_ONCE; i++) add_step(sums, x, at + i, weight, steps, rows, depth);
      }
    } while ((step += STEPS_AT_ONCE) < end);
    UNROLLED(int r = 0; r < rows; r++) UNROLLED(int v = 0; v < VECTORS; v++) {
      if (depth == 1) totals[r][v] = (Floats)sums[r][v];
      else totals[r][v] = add_sum(totals[r][v], sums[r][v], grids[r * p->groups]);
    }
  }
  UNROLLED(int r = 0; r < rows; r++) write_row(p, row + r, column, totals[r], depth);
}

// Each count of rows gets code of its own, so that its sums stay in registers.
#define TILE(rows, depth) tile(p, row, column, next, pace, rows, depth)
#define CASE(rows) case rows: p->depth == 1 ? TILE(rows, 1) : p->depth == 2 ? TILE(rows, 2) : TILE(rows, 4); break;

// In a pass of its own, where no sums hold the registers.
static void activate(const Matmul *p, int64_t row, int64_t rows, int64_t column) {
  const int64_t activation = p->activation, count = least(COLUMNS, p->n - column);
  for (int64_t at = row * p->n + column; rows--; at += p->n) {
    float *out = p->out + at;
    const float *times = p->times ? p->times + at : NULL;
    if (count == COLUMNS) {
      UNROLLED(int v = 0; v < VECTORS; v++)
        ((Floats *)out)[v] = activated(((Floats *)out)[v], activation) * (times ? ((const Floats *)times)[v] : repeated(1));
    } else {
      for (int64_t i = 0; i < count; i++) out[i] = activated(repeated(out[i]), activation)[0] * (times ? times[i] : 1);
    }
  }
}

static void strip(const Matmul *p, int64_t row, int64_t end, int64_t column) {
  // The tiles share the fetching evenly, so that memory is busy for as long as the core is.
  const int64_t tiles = (end - row - 1) / ROWS + 1, sharing = tiles < FETCHING_TILES ? tiles : FETCHING_TILES;
  const int64_t pace = (COLUMNS * sizeof(Step) - 1) / sharing + 1;
  for (int64_t turn = 0; row < end; turn++) {
    int64_t left = end - row, rows = left <= ROWS ? left : left < 2 * ROWS ? (left + 1) / 2 : ROWS;
    const char *next = (const char *)(p->weight + (column + COLUMNS) * p->steps) + (turn < sharing) * turn * pace * p->steps;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
    if (p->activation || p->times) activate(p, row, rows, column);
    row += rows;
  }
}

// Some CPUs have another way to the same integer sums. variant.py decides whether it is used.
#if defined(__AMX_INT8__) || defined(__aarch64__)
#include "bytes.h"
#define VARIANT
#elif defined(__AVX512VNNI__) && defined(__SSE4A__)
#include "winograd.h"
#define VARIANT
#else
enum { TALL, FEWEST_ROWS = 0, VARIANT_DEPTHS = 0 };
static int may_use_variant(void) { return 0; }
#endif

static int64_t variant_depths;

int64_t safeserve_use_variant(int64_t depths) { return variant_depths = depths && may_use_variant() ? depths & VARIANT_DEPTHS : 0; }

static int round_rows(const void *context, int64_t from, int64_t to) {
  const Matmul *p = context;
  const int64_t k = p->steps * p->depth;
  for (int64_t row = from; row < to; row++) {
    const float *x = p->inputs + row * k;
    Step *rounded = p->x + row * p->steps;
    Grid *grid = p->grids + row * p->groups;
    if (p->depth == 4) *grid = round_to_8(x, p->balance, k, rounded);
    for (int64_t i = 0; p->depth == 2 && i < k; i += GROUP, grid++) {
      *grid = round_to_16(x + i, least(GROUP, k - i), rounded + i / 2);
#ifdef VARIANT
      if (p->in_variant) prepare_inputs(rounded + i / 2, least(GROUP, k - i), grid);
#endif
    }
  }
  return 0;
}

// An item is a strip: COLUMNS outputs for one block of rows.
static int multiply_strips(const void *context, int64_t from, int64_t to) {
  const Matmul *p = context;
  const int64_t strips = round_up(p->n, COLUMNS) / COLUMNS;
#ifdef VARIANT
  if (p->in_variant) {
    Step *room = aligned_alloc(64, COLUMNS * p->steps * sizeof(Step));
    if (!room) return 1;
    begin_strips();
    for (int64_t item = from; item < to; item++) {
      const int64_t row = item / strips * p->block;
      variant_strip(p, row, least(row + p->block, p->m), item % strips * COLUMNS, room);
    }
    end_strips();
    free(room);
    return 0;
  }
#endif
  for (int64_t item = from; item < to; item++) {
    const int64_t row = item / strips * p->block;
    strip(p, row, least(row + p->block, p->m), item % strips * COLUMNS);
  }
  return 0;
}

// k is a multiple of 16. `columns` holds the bias, the scales and the totals, each padded to a multiple of WIDEST_TILE.
int safeserve_linear(const float *x, const float *times, const void *weight, const float *columns, const float *balance,
                     float *out, int64_t m, int64_t n, int64_t k, int64_t depth, int64_t activation, int64_t threads) {
  if (!m) return 0;
  const int in_variant = (variant_depths & depth) && m >= FEWEST_ROWS && k % 64 == 0;
  const int64_t steps = k / depth, coarse = depth > 1 ? m : 0, padded = round_up(n, WIDEST_TILE);
  const int64_t groups = depth == 2 ? round_up(k, GROUP) / GROUP : 1, room = (coarse + (in_variant ? TALL : 0)) * steps;
  Step *rounded = aligned_alloc(64, round_up(room * sizeof(Step) + coarse * groups * sizeof(Grid) + 1, 64));
  if (!rounded) return 1;
  const int64_t blocks = m * steps * sizeof(Step) / BLOCK_BYTES + 1, block = round_up((m - 1) / blocks + 1, in_variant ? TALL : ROWS);
  const Matmul p = {x, times, balance, coarse ? rounded : (Step *)x, (Grid *)(rounded + room), weight, columns,
                    columns + padded, columns + 2 * padded, out, m, n, steps, groups, depth, activation, block, in_variant};
  safeserve_parallel(round_rows, &p, coarse, m * k < FEW_NUMBERS ? 1 : threads);
  const int failed = safeserve_parallel(multiply_strips, &p, round_up(m, block) / block * (round_up(n, COLUMNS) / COLUMNS), threads);
  free(rounded);
  return failed;
}
