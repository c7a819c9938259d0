// The attention of one head, for several queries at a time. Its keys and values are first copied close together.
#include "kernel.h"

enum { ROWS = 6, COLUMNS = 2 * LANES };

typedef struct {
  const float *query, *key, *value;  // one head's, a token every `stride`
  float *out;                        // a token every `out_stride`
  const float *bias;                 // NULL, or a row every `bias_stride`. COLUMNS more can be read after each row.
  const int64_t *spans;              // NULL, or for each ROWS queries, their first key and the one after their last
  int64_t width, size, stride, out_stride, bias_stride;
  float scale;
  int64_t cached;  // The first so many tokens have no query and no output.
} Head;

// An odd number of cache lines, so that a column's do not compete for one place in the cache.
static int64_t padded_width(int64_t width) { return ((width + COLUMNS + 15) / 16 | 1) * 16; }

// Room for a head's keys, transposed; its values, side by side; and the scores of ROWS queries.
static float *make_scratch(int64_t width, int64_t size) {
  const int64_t bytes = (size + round_up(size, COLUMNS) + ROWS) * padded_width(width) * sizeof(float);
  float *scratch = aligned_alloc(64, bytes);
  return scratch ? memset(scratch, 0, bytes) : NULL;
}

// sums[r] = sum over i of a[r][i] * b[i], where b has a row of COLUMNS every `stride`.
INLINE void multiply(const float *a[ROWS], const float *b, int64_t stride, int64_t from, int64_t to, Floats sums[ROWS][2]) {
  UNROLLED(int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = (Floats){0};
  _Pragma("GCC unroll 2") for (int64_t i = from; i < to; i++) {
    const Floats *row = (const Floats *)(b + i * stride);
    UNROLLED(int r = 0; r < ROWS; r++) UNROLLED(int v = 0; v < 2; v++) sums[r][v] = multiply_add(repeated(a[r][i]), row[v], sums[r][v]);
  }
}

// For x <= 0. Results that would be slow to multiply become 0, and NaN stays.
INLINE Floats exponential(Floats x) { return (Floats)((Words)power_of_two(x * 1.44269504f) & ~(Words)(x < -60)); }

// The scores from `column` on, with -inf in place of those from `end` on.
INLINE Floats cut_off(Floats scores, int64_t column, int64_t end) {
  static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words kept = (Words)(*(const Integers *)lanes < (int32_t)(end - column));
  return (Floats)(((Words)scores & kept) | ((Words)repeated(-INFINITY) & ~kept));
}

// A head's tokens lie too far apart for the CPU to fetch the next by itself.
INLINE void fetch(const float *token, int64_t size) {
  for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(token + i);
}

// `width` is that of the head.
INLINE void copy_token(const float *key, const float *value, int64_t token, int64_t width, int64_t size, float *scratch) {
  const int64_t whole = size / LANES * LANES, padded = padded_width(width);
  float *values = scratch + size * padded + token * round_up(size, COLUMNS);
  UNROLLED(int64_t i = 0; i < size; i++) scratch[i * padded + token] = key[i];
  for (int64_t i = 0; i < whole; i += LANES) *(Floats *)(values + i) = *(const Floats *)(value + i);
  for (int64_t i = whole; i < size; i++) values[i] = value[i];
}

// Every token has been copied.
INLINE void attend_to_copies(const Head *h, float *scratch, int causal) {
  const int64_t size = h->size, room = round_up(size, COLUMNS), padded = padded_width(h->width), count = h->width - h->cached;
  float *keys = scratch, *values = keys + size * padded, *scores = values + room * padded;
  for (int64_t row = 0; row < count; row += ROWS) {
    const int64_t last = causal && row + ROWS < count ? h->cached + row + ROWS : h->width;
    const int64_t first = h->spans ? h->spans[row / ROWS * 2] : 0, end = h->spans ? h->spans[row / ROWS * 2 + 1] : last;
    const int64_t start = first / LANES * LANES;
    const float *queries[ROWS], *biases[ROWS], *weights[ROWS];
    Floats sums[ROWS][2], tops[ROWS];
    float shares[ROWS];
    UNROLLED(int r = 0; r < ROWS; r++) {
      const int64_t token = row + r < count ? row + r : row;
      queries[r] = h->query + token * h->stride, weights[r] = scores + r * padded, tops[r] = repeated(-FLT_MAX);
      biases[r] = h->bias ? h->bias + token * h->bias_stride : NULL;
      fetch(queries[r] + ROWS * h->stride, size), fetch(h->out + token * h->out_stride, size);
    }
    for (int64_t column = start; column < end; column += COLUMNS) {
      multiply(queries, keys + column, padded, 0, size, sums);
      UNROLLED(int r = 0; r < ROWS; r++) UNROLLED(int v = 0; v < 2; v++) {
        Floats score = sums[r][v] * h->scale;
        if (h->bias) score += ((const Floats *)(biases[r] + column))[v];
        const int64_t seen = causal && row + r < count ? h->cached + row + r + 1 : end;
        if (column + COLUMNS > seen) score = cut_off(score, column + v * LANES, seen);
        ((Floats *)(scores + r * padded + column))[v] = score, tops[r] = larger(score, tops[r]);
      }
    }
    UNROLLED(int r = 0; r < ROWS; r++) {
      Floats total = {0};
      const float top = across(tops[r], 1);
      for (int64_t column = start; column < end; column += LANES) {
        Floats *score = (Floats *)(scores + r * padded + column);
        total += *score = exponential(*score - top);
      }
      shares[r] = 1 / (across(total, 0) + FLT_MIN);  // A query that sees nothing gets zeros, as in torch.
    }
    for (int64_t column = 0; column < size; column += COLUMNS) {
      multiply(weights, values + column, room, first, end, sums);
      UNROLLED(int r = 0; r < ROWS; r++) if (row + r < count) {
        float *out = h->out + (row + r) * h->out_stride + column, edge[COLUMNS];
        UNROLLED(int v = 0; v < 2; v++) ((Floats *)(column + COLUMNS <= size ? out : edge))[v] = sums[r][v] * shares[r];
        if (column + COLUMNS > size) memcpy(out, edge, (size - column) * sizeof(float));
      }
    }
  }
}
