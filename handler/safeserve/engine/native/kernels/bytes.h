// A linear layer on the instructions that multiply only bytes: Intel's AMX, and Arm's i8mm or dot products.
//
// An int16 is 256 times its high byte plus its low one, both signed, so a product is four of theirs. The integer sums are
// exact, and so the outputs equal those of `strip` to the last bit. linear.c includes this file after its own parts.

#ifdef __AMX_INT8__
#include <sys/syscall.h>
#include <unistd.h>

enum { TALL = 16, FEWEST_ROWS = 12 };

// Linux lends the tiles' registers only to a process that has asked for them.
static int may_use_variant(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

INLINE void begin_strips(void) {
  static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
  } __attribute__((aligned(64))) shapes = {1, .bytes = {64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&shapes);
}

INLINE void end_strips(void) { _tile_release(); }

// Sixteen steps of a panel are a tile as they lie. Tiles 0 to 3 hold the sums, 4 the inputs, and 5 and 6 the weights.
#define ADD_PANEL(panel, tile)                                  \
  _tile_loadd(tile, w + panel * apart + step * PANEL, 64);      \
  if (is_signed) _tile_dpbssd(panel, 4, tile);                  \
  else _tile_dpbusd(panel, 4, tile)

// TALL rows of `x`, which lie `stride` apart, times a strip's panels, which lie `apart`.
INLINE void multiply_bytes(const Step *x, int64_t stride, const Step *w, int64_t apart, int64_t steps, int is_signed,
                           Words sums[TALL][VECTORS]) {
  __asm__ volatile("" ::: "memory");  // Not every compiler knows that a tile's load reads memory.
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t step = 0; step < steps; step += 16) {
    _tile_loadd(4, x + step, stride * sizeof(Step));
    ADD_PANEL(0, 5);
    ADD_PANEL(1, 6);
    ADD_PANEL(2, 5);
    ADD_PANEL(3, 6);
  }
  _tile_stored(0, &sums[0][0], sizeof sums[0]);
  _tile_stored(1, &sums[0][1], sizeof sums[0]);
  _tile_stored(2, &sums[0][2], sizeof sums[0]);
  _tile_stored(3, &sums[0][3], sizeof sums[0]);
}
#else
enum { TALL = ROWS, FEWEST_ROWS = 4 };

static int may_use_variant(void) { return 1; }
INLINE void begin_strips(void) {}
INLINE void end_strips(void) {}

// A strip is one panel here, and all bytes are signed.
INLINE void multiply_bytes(const Step *x, int64_t stride, const Step *w, int64_t apart, int64_t steps, int is_signed,
                           Words sums[TALL][VECTORS]) {
  Words own[TALL][VECTORS];
  UNROLLED(int r = 0; r < TALL; r++) UNROLLED(int v = 0; v < VECTORS; v++) own[r][v] = (Words){0};
#ifdef __ARM_FEATURE_MATMUL_INT8
  // One instruction takes two steps of two rows and two outputs. own[r] has a vector's first two outputs, and own[r + 1] its last.
  for (int64_t step = 0; step < steps; step += 2) {
    int8x16_t rows[TALL / 2];
    UNROLLED(int r = 0; r < TALL; r += 2)
      rows[r / 2] = (int8x16_t)vcombine_u32(vld1_u32(x + r * stride + step), vld1_u32(x + (r + 1) * stride + step));
    UNROLLED(int v = 0; v < VECTORS; v++) UNROLLED(int half = 0; half < 2; half++) {
      const Floats *first = (const Floats *)(w + step * PANEL) + v;
      const int8x16_t outputs = (int8x16_t)zip(first[0], first[VECTORS], half);
      UNROLLED(int r = 0; r < TALL; r += 2) own[r + half][v] = (Words)vmmlaq_s32((int32x4_t)own[r + half][v], rows[r / 2], outputs);
    }
  }
  UNROLLED(int r = 0; r < TALL; r += 2) UNROLLED(int v = 0; v < VECTORS; v++) {
    sums[r][v] = (Words)vzip1q_u64((uint64x2_t)own[r][v], (uint64x2_t)own[r + 1][v]);
    sums[r + 1][v] = (Words)vzip2q_u64((uint64x2_t)own[r][v], (uint64x2_t)own[r + 1][v]);
  }
#else
  for (int64_t step = 0; step < steps; step++) UNROLLED(int r = 0; r < TALL; r++) UNROLLED(int v = 0; v < VECTORS; v++)
    own[r][v] = add_products(own[r][v], in_every_lane(x + r * stride + step), ((const Words *)(w + step * PANEL))[v], 4);
  UNROLLED(int r = 0; r < TALL; r++) UNROLLED(int v = 0; v < VECTORS; v++) sums[r][v] = own[r][v];
#endif
}
#endif

enum { VARIANT_DEPTHS = 2 + 4 };

typedef int16_t Shorts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int8_t Bytes __attribute__((vector_size(2 * LANES), aligned(4), may_alias));

// No int16 here exceeds LARGEST_SHORT, so the sum does not overflow.
INLINE Shorts high_bytes(Shorts x) { return (x + 128) >> 8; }

// In place, a group of `count` int16 inputs becomes their high bytes and then their low ones.
static void prepare_inputs(Step *group, int64_t count, Grid *unused) {
  Shorts whole[GROUP / 2 / LANES];
  memcpy(whole, group, count * sizeof(int16_t));
  for (int64_t i = 0; i < count / 2 / LANES; i++) {
    ((Bytes *)group)[i] = __builtin_convertvector(high_bytes(whole[i]), Bytes);
    ((Bytes *)(group + count / 4))[i] = __builtin_convertvector(whole[i], Bytes);
  }
}

// Each output's four bytes, from the low bytes of its int16 pairs in two steps.
INLINE Words joined(Words first, Words second) {
  return (first & 0xff) | (first >> 8 & 0xff00) | (second << 16 & 0xff0000) | (second << 8 & 0xff000000);
}

// A copy of a strip's int16 panels, in which each group has its low bytes and then its high ones.
static void split_weights(const Step *weight, int64_t steps, Step *split) {
  for (int64_t panel = 0; panel < COLUMNS / PANEL; panel++)
    for (int64_t first = 0; first < steps; first += GROUP / 2) {
      const int64_t half = least(GROUP / 2, steps - first) / 2, at = (panel * steps + first) * PANEL;
      for (int64_t i = 0; i < half * PANEL; i += LANES) {
        const Step *from = weight + at + i / PANEL * PANEL + i;
        const Shorts a = *(const Shorts *)from, b = *(const Shorts *)(from + PANEL);
        *(Words *)(split + at + i) = joined((Words)a, (Words)b);
        *(Words *)(split + at + half * PANEL + i) = joined((Words)high_bytes(a), (Words)high_bytes(b));
      }
    }
}

// `split` is room for a strip's weights. The inputs have TALL rows to spare.
static void variant_strip(const Matmul *p, int64_t row, int64_t end, int64_t column, Step *split) {
  const int64_t steps = p->steps, apart = steps * PANEL;
  const Step *weight = p->weight + column * steps;
  if (p->depth == 2) split_weights(weight, steps, split);
  for (; row < end; row += TALL) {
    const Step *x = p->x + row * steps;
    const int64_t rows = least(TALL, end - row);
    _Alignas(64) Words highs[TALL][VECTORS], mixed[TALL][VECTORS], lows[TALL][VECTORS];
    Floats totals[TALL][VECTORS] = {0};
    for (int64_t group = 0; group < p->groups; group++) {
      const int64_t first = group * GROUP / 2, half = least(GROUP / 2, steps - first) / 2;
      if (p->depth == 4) {
        multiply_bytes(x, steps, weight, apart, steps, 0, lows);
      } else {
        multiply_bytes(x + first, steps, split + (first + half) * PANEL, apart, half, 1, highs);
        multiply_bytes(x + first, steps, split + first * PANEL, apart, 2 * half, 1, mixed);
        multiply_bytes(x + first + half, steps, split + first * PANEL, apart, half, 1, lows);
      }
      for (int64_t r = 0; r < rows; r++) UNROLLED(int v = 0; v < VECTORS; v++) {
        Words sum = lows[r][v];
        if (p->depth == 2) sum += (highs[r][v] << 16) + (mixed[r][v] << 8);
        totals[r][v] = add_sum(totals[r][v], sum, p->grids[(row + r) * p->groups + group]);
      }
    }
    for (int64_t r = 0; r < rows; r++) write_row(p, row + r, column, totals[r], p->depth);
    if (p->activation || p->times) activate(p, row, rows, column);
  }
}
