// softmax(scale * query * key^T + bias) * value, in float32, over only the keys that a query may see.
//
// safeserve_attention takes texts that lie end to end, and their offsets. safeserve_masked_attention takes torch's mask.
// In a row of packed texts most of that is -inf, so a few queries at a time go from their first key to their last.
#include "kernel.h"

enum { ROWS = 6, COLUMNS = 2 * LANES };

typedef struct {
  const float *query, *key, *value;  // one head's, a token every `stride`
  float *out;                        // a token every `out_stride`
  const float *bias;                 // NULL, or a row every `bias_stride`. COLUMNS more can be read after each row.
  const int64_t *spans;              // NULL, or for each ROWS queries, their first key and the one after their last
  int64_t width, size, stride, out_stride, bias_stride;
  float scale;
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

static void attend(const Head *h, float *scratch) {
  const int64_t size = h->size, whole = size / LANES * LANES, room = round_up(size, COLUMNS), padded = padded_width(h->width);
  float *keys = scratch, *values = keys + size * padded, *scores = values + room * padded;
  for (int64_t token = 0; token < h->width; token++) {
    const float *key = h->key + token * h->stride, *value = h->value + token * h->stride;
    fetch(key + 8 * h->stride, size), fetch(value + 8 * h->stride, size);
    UNROLLED(int64_t i = 0; i < size; i++) keys[i * padded + token] = key[i];
    for (int64_t i = 0; i < whole; i += LANES) *(Floats *)(values + token * room + i) = *(const Floats *)(value + i);
    for (int64_t i = whole; i < size; i++) values[token * room + i] = value[i];
  }
  for (int64_t row = 0; row < h->width; row += ROWS) {
    const int64_t first = h->spans ? h->spans[row / ROWS * 2] : 0, end = h->spans ? h->spans[row / ROWS * 2 + 1] : h->width;
    const int64_t start = first / LANES * LANES;
    const float *queries[ROWS], *biases[ROWS], *weights[ROWS];
    Floats sums[ROWS][2], tops[ROWS];
    float shares[ROWS];
    UNROLLED(int r = 0; r < ROWS; r++) {
      const int64_t token = row + r < h->width ? row + r : row;
      queries[r] = h->query + token * h->stride, weights[r] = scores + r * padded, tops[r] = repeated(-FLT_MAX);
      biases[r] = h->bias ? h->bias + token * h->bias_stride : NULL;
      fetch(queries[r] + ROWS * h->stride, size), fetch(h->out + token * h->out_stride, size);
    }
    for (int64_t column = start; column < end; column += COLUMNS) {
      multiply(queries, keys + column, padded, 0, size, sums);
      UNROLLED(int r = 0; r < ROWS; r++) UNROLLED(int v = 0; v < 2; v++) {
        Floats score = sums[r][v] * h->scale;
        if (h->bias) score += ((const Floats *)(biases[r] + column))[v];
        if (column + COLUMNS > end) score = cut_off(score, column + v * LANES, end);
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
      UNROLLED(int r = 0; r < ROWS; r++) if (row + r < h->width) {
        float *out = h->out + (row + r) * h->out_stride + column, edge[COLUMNS];
        UNROLLED(int v = 0; v < 2; v++) ((Floats *)(column + COLUMNS <= size ? out : edge))[v] = sums[r][v] * shares[r];
        if (column + COLUMNS > size) memcpy(out, edge, (size - column) * sizeof(float));
      }
    }
  }
}

typedef struct {
  const float *joined, *bias;
  const int64_t *offsets;
  float *out;
  int64_t texts, heads, size, farthest, longest;
} Texts;

// An item is one head of one text. They go head by head, so that the threads share a long text evenly.
static int attend_in_texts(const void *context, int64_t from, int64_t to) {
  const Texts *p = context;
  const int64_t hidden = p->heads * p->size;
  float *scratch = make_scratch(p->longest, p->size);
  for (int64_t item = from; scratch && item < to; item++) {
    const int64_t head = item / p->texts, *offset = p->offsets + item % p->texts;
    const float *query = p->joined + offset[0] * 3 * hidden + head * p->size;
    const float *bias = p->bias ? p->bias + head * (2 * p->farthest + 1) + p->farthest : NULL;
    const Head h = {query, query + hidden, query + 2 * hidden, p->out + offset[0] * hidden + head * p->size, bias, NULL,
                    offset[1] - offset[0], p->size, 3 * hidden, hidden, -1, 1 / __builtin_sqrtf(p->size)};
    attend(&h, scratch);
  }
  const int failed = !scratch;
  free(scratch);
  return failed;
}

// `joined` is [tokens, 3, heads, size], for the query, the key and the value. `offsets` has one more entry than there are
// texts. `bias` is NULL, or [heads, 2 * farthest + 1] by the key's distance from the query, where `farthest` exceeds
// the longest text by 32. Returns nonzero if memory ran out.
int safeserve_attention(const float *joined, const int64_t *offsets, const float *bias, float *out, int64_t texts,
                        int64_t heads, int64_t size, int64_t farthest, int64_t threads) {
  Texts p = {joined, bias, offsets, out, texts, heads, size, farthest, 0};
  for (int64_t text = 0; text < texts; text++)
    if (offsets[text + 1] - offsets[text] > p.longest) p.longest = offsets[text + 1] - offsets[text];
  return safeserve_parallel(attend_in_texts, &p, heads * texts, threads);
}

typedef struct {
  const float *query, *key, *value, *mask;
  float *out, *biases;  // the mask again, [rows, width, padded]
  int64_t *spans;
  int64_t width, padded, heads, size;
  float scale;
} Rows;

static int64_t *spans_of(const Rows *p, int64_t row) { return p->spans + 2 * row * (p->width / ROWS + 1); }

static int read_masks(const void *context, int64_t from, int64_t to) {
  const Rows *p = context;
  for (int64_t row = from; row < to; row++)
    for (int64_t token = 0; token < p->width; token++) {
      const float *mask = p->mask + (row * p->width + token) * p->width;
      float *copy = p->biases + (row * p->width + token) * p->padded;
      int64_t first = 0, end = p->width, *span = spans_of(p, row) + token / ROWS * 2;
      while (first < p->width && mask[first] == -INFINITY) first++;
      while (end > 0 && mask[end - 1] == -INFINITY) end--;
      if (token % ROWS == 0 || first < span[0]) span[0] = first;
      if (token % ROWS == 0 || end > span[1]) span[1] = end;
      memcpy(copy, mask, p->width * sizeof(float));
      memset(copy + p->width, 0, (p->padded - p->width) * sizeof(float));
    }
  return 0;
}

static int attend_in_rows(const void *context, int64_t from, int64_t to) {
  const Rows *p = context;
  const int64_t stride = p->heads * p->size;
  float *scratch = make_scratch(p->width, p->size);
  for (int64_t item = from; scratch && item < to; item++) {
    const int64_t row = item / p->heads, at = row * p->width * stride + item % p->heads * p->size;
    const Head h = {p->query + at, p->key + at, p->value + at, p->out + at, p->biases + row * p->width * p->padded,
                    spans_of(p, row), p->width, p->size, stride, stride, p->padded, p->scale};
    attend(&h, scratch);
  }
  const int failed = !scratch;
  free(scratch);
  return failed;
}

// The mask is [rows, width, width], and the others [rows, width, heads, size]. Returns nonzero if memory ran out.
int safeserve_masked_attention(const float *query, const float *key, const float *value, const float *mask, float *out,
                               int64_t rows, int64_t width, int64_t heads, int64_t size, double scale, int64_t threads) {
  const int64_t padded = padded_width(width), floats = rows * width * padded, tiles = rows * (width / ROWS + 1);
  float *block = aligned_alloc(64, round_up(floats * sizeof(float) + 2 * tiles * sizeof(int64_t), 64));
  if (!block) return 1;
  const Rows p = {query, key, value, mask, out, block, (int64_t *)(block + floats), width, padded, heads, size, scale};
  safeserve_parallel(read_masks, &p, rows, threads);
  const int failed = safeserve_parallel(attend_in_rows, &p, rows * heads, threads);
  free(block);
  return failed;
}
