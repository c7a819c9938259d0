// A linear layer in int16 by Winograd's inner product, for AMD's cores, which can add twice as often as they multiply.
//
// With inputs a and b and their weights u and v, a*u + b*v = (a + v) * (b + u) - a*b - u*v. The last two terms belong to
// a row alone and to a column alone, so a tile needs half of the products. The sums may wrap around on the way, but they
// end as those of `strip`, to the last bit. linear.c includes this file after its own parts.

enum { TALL = 5, FEWEST_ROWS = 20, VARIANT_DEPTHS = 2 };  // A tile's sums, two steps of weights and four more fill the registers.

static int may_use_variant(void) { return 1; }
INLINE void begin_strips(void) {}
INLINE void end_strips(void) {}

// No int16 here exceeds LARGEST_SHORT, so the sum of two fits.
INLINE Words add_shorts(Words a, Words b) {
  Words sum;
  __asm__ volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Finds the a*b of a group of `count` inputs, whose steps are taken in pairs.
INLINE void prepare_inputs(const Step *group, int64_t count, Grid *grid) {
  Words sums = {0};
  for (int64_t i = 0; i < count / 2; i += LANES) {
    const Words steps = *(const Words *)(group + i);
    sums = add_products(sums, steps, (Words)_mm512_srli_epi64((Bits)steps, 32), 2);
  }
  grid->own_products = _mm512_reduce_add_epi32((Bits)sums);
}

// A strip's panel is one vector wide here.
INLINE Words weights_at(const Step *weight, int64_t steps, int64_t step, int v) { return ((const Words *)weight)[v * steps + step]; }

// Fills `offsets`, which is [groups, VECTORS], with minus the u*v of each group.
static void find_offsets(const Step *weight, int64_t steps, Words *offsets) {
  for (int64_t first = 0; first < steps; first += GROUP / 2, offsets += VECTORS) {
    Words sums[VECTORS] = {0};
    for (int64_t step = first; step < least(first + GROUP / 2, steps); step += 2) UNROLLED(int v = 0; v < VECTORS; v++)
      sums[v] = add_products(sums[v], weights_at(weight, steps, step, v), weights_at(weight, steps, step + 1, v), 2);
    UNROLLED(int v = 0; v < VECTORS; v++) offsets[v] = -sums[v];
  }
}

// As in `tile`, `next` is fetched meanwhile, `pace` bytes for each step.
static void paired_tile(const Matmul *p, int64_t row, int64_t column, const Words *offsets, const char *next, int64_t pace) {
  const int64_t steps = p->steps, groups = p->groups;
  const Step *x[TALL], *weight = p->weight + column * steps;
  UNROLLED(int r = 0; r < TALL; r++) {
    x[r] = p->x + (row + r) * steps;
    __asm__("" : "+r"(x[r]));
  }
  const Grid *grids = p->grids + row * groups;
  volatile Floats totals[TALL][VECTORS];
  UNROLLED(int r = 0; r < TALL; r++) UNROLLED(int v = 0; v < VECTORS; v++) totals[r][v] = (Floats){0};
  for (int64_t step = 0; step < steps; grids++, offsets += VECTORS) {
    Words sums[TALL][VECTORS];
    UNROLLED(int r = 0; r < TALL; r++) UNROLLED(int v = 0; v < VECTORS; v++) sums[r][v] = offsets[v] - grids[r * groups].own_products;
    const int64_t end = least(step + GROUP / 2, steps);
    do {
      __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + pace, 0, 2), next += 2 * pace;
      Words first[VECTORS], second[VECTORS];
      UNROLLED(int v = 0; v < VECTORS; v++) first[v] = weights_at(weight, steps, step, v), second[v] = weights_at(weight, steps, step + 1, v);
      UNROLLED(int r = 0; r < TALL; r++) {
        const Words a = in_every_lane(x[r] + step), b = in_every_lane(x[r] + step + 1);
        UNROLLED(int v = 0; v < VECTORS; v++) sums[r][v] = add_products(sums[r][v], add_shorts(a, second[v]), add_shorts(b, first[v]), 2);
      }
    } while ((step += 2) < end);
    UNROLLED(int r = 0; r < TALL; r++) UNROLLED(int v = 0; v < VECTORS; v++) totals[r][v] = add_sum(totals[r][v], sums[r][v], grids[r * groups]);
  }
  UNROLLED(int r = 0; r < TALL; r++) write_row(p, row + r, column, totals[r], 2);
}

// `room` is as large as a strip's weights. The rows that do not fill a tile go the usual way.
static void variant_strip(const Matmul *p, int64_t row, int64_t end, int64_t column, Step *room) {
  find_offsets(p->weight + column * p->steps, p->steps, (Words *)room);
  const int64_t tiles = (end - row) / TALL, sharing = most(1, least(tiles, FETCHING_TILES));
  const int64_t pace = (COLUMNS * sizeof(Step) - 1) / sharing + 1;
  for (int64_t turn = 0; turn < tiles; turn++, row += TALL) {
    const char *next = (const char *)(p->weight + (column + COLUMNS) * p->steps) + (turn < sharing) * turn * pace * p->steps;
    paired_tile(p, row, column, (const Words *)room, next, pace);
    if (p->activation || p->times) activate(p, row, TALL, column);
  }
  if (row < end) strip(p, row, end, column);
}
