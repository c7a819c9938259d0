// The attention of one head, for a block of queries at a time.
//
// A vector runs across the queries, so the softmax needs no sum across lanes and the keys stay as they lie. The keys
// pass in blocks too, as in FlashAttention, so only one block of scores exists at a time. Scores are powers of 2.
#include "kernel.h"

enum {
  ROWS = 6,                      // A tile is ROWS by VECTORS sums.
  VECTORS = LANES == 8 ? 2 : 4,  // AVX2 has half as many registers as the others.
  QUERIES = LANES * VECTORS,
  KEYS = 16 * ROWS,
  ANY_DISTANCE = 1 << 30,
};
static const float LOG2_E = 1.44269504f;

// One head of one text, and a thread's room to work on it. A distance is a query's position less a key's.
typedef struct {
  const Attention *options;
  int64_t number, length;  // of the head, and of the text
  float *keys, *values;    // [length, size]
  float *staged;           // [LANES, size in whole vectors]: tokens on their way into `across`, or out of `mixed`
  float *across, *mixed;   // [size, QUERIES]: the block's queries, and their outputs so far
  float *scores;           // [KEYS, QUERIES]
  float *by_query;         // [buckets, QUERIES]: each query times the key of each bucket
  float *by_key;           // [buckets, key_stride]: each key times the query of each bucket
  int64_t key_stride;
} Head;

// The caller frees `staged`, which is NULL if memory ran out. A tile may write up to ROWS rows past a matrix's end.
static Head make_room(const Attention *o, int64_t longest) {
  const int64_t room = round_up(o->size + ROWS, 16), buckets = o->positions ? o->bucket_count + ROWS : 0;
  Head h = {o, .key_stride = (round_up(longest, 16) / 16 | 1) * 16};  // An odd number of lines spreads over the cache.
  const int64_t tokens = round_up(longest * o->size, 16);
  const int64_t floats = (LANES + 2 * QUERIES) * room + (KEYS + buckets) * QUERIES + buckets * h.key_stride + 2 * tokens;
  if (!(h.staged = aligned_alloc(64, floats * sizeof(float)))) return h;
  h.across = h.staged + LANES * room, h.mixed = h.across + QUERIES * room, h.scores = h.mixed + QUERIES * room;
  h.by_query = h.scores + KEYS * QUERIES, h.by_key = h.by_query + buckets * QUERIES;
  h.keys = h.by_key + buckets * h.key_stride, h.values = h.keys + tokens;
  memset(h.staged, 0, LANES * room * sizeof(float));
  return h;
}

typedef struct {
  const float *at;
  int64_t rows, columns, row_stride, column_stride;
} Matrix;

INLINE void multiply_in_tiles(Matrix a, const float *b, const Floats *kept, float *out, int64_t out_stride, int vectors) {
  for (int64_t row = 0; row < a.rows; row += ROWS, out += ROWS * out_stride) {
    const float *rows[ROWS];
    Floats sums[ROWS][VECTORS];
    UNROLLED(int r = 0; r < ROWS; r++) {
      rows[r] = a.at + least(row + r, a.rows - 1) * a.row_stride;
      UNROLLED(int v = 0; v < vectors; v++) {
        sums[r][v] = (Floats){0};
        if (kept) sums[r][v] = kept[v] * ((Floats *)(out + r * out_stride))[v];
      }
    }
    for (int64_t i = 0, at = 0; i < a.columns; i++, at += a.column_stride) {
      const Floats *some = (const Floats *)(b + i * QUERIES);
      UNROLLED(int r = 0; r < ROWS; r++) UNROLLED(int v = 0; v < vectors; v++)
        sums[r][v] = multiply_add(repeated(rows[r][at]), some[v], sums[r][v]);
    }
    UNROLLED(int r = 0; r < ROWS; r++) UNROLLED(int v = 0; v < vectors; v++) ((Floats *)(out + r * out_stride))[v] = sums[r][v];
  }
}

// out = kept * out + a * b, for the first so many vectors of each row. `b` is [columns, QUERIES], and `kept` may be NULL.
static void multiply(Matrix a, const float *b, const Floats *kept, float *out, int64_t out_stride, int vectors) {
  if (vectors == 1) multiply_in_tiles(a, b, kept, out, out_stride, 1);
  else if (vectors == VECTORS) multiply_in_tiles(a, b, kept, out, out_stride, VECTORS);
  else if (vectors == 2) multiply_in_tiles(a, b, kept, out, out_stride, 2);
  else multiply_in_tiles(a, b, kept, out, out_stride, VECTORS - 1);
}

// A square of LANES by LANES.
static void transpose(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
  Floats rows[LANES], zipped[LANES];
  UNROLLED(int i = 0; i < LANES; i++) rows[i] = *(const Floats *)(from + i * from_stride);
  UNROLLED(int turn = 1; turn < LANES; turn *= 2) {
    UNROLLED(int i = 0; i < LANES; i++) zipped[i] = zip(rows[i / 2], rows[i / 2 + LANES / 2], i % 2);
    UNROLLED(int i = 0; i < LANES; i++) rows[i] = zipped[i];
  }
  UNROLLED(int i = 0; i < LANES; i++) *(Floats *)(to + i * to_stride) = rows[i];
}

// A head's tokens lie too far apart for the CPU to fetch the next by itself.
INLINE void fetch(const float *token, int64_t size) {
  for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(token + i);
}

// `turn` is NULL, or has the cosines and then the sines to rotate by.
static void copy_token(const float *x, const float *turn, float scale, int64_t size, float *out) {
  const int64_t half = turn ? size / 2 : size, whole = half / LANES * LANES;
  if (!turn) {
    for (int64_t i = 0; i < whole; i += LANES) *(Floats *)(out + i) = *(const Floats *)(x + i) * scale;
    for (int64_t i = whole; i < size; i++) out[i] = x[i] * scale;
    return;
  }
  for (int64_t i = 0; i < whole; i += LANES) {
    const Floats a = *(const Floats *)(x + i) * scale, b = *(const Floats *)(x + half + i) * scale;
    const Floats cosine = *(const Floats *)(turn + i), sine = *(const Floats *)(turn + half + i);
    *(Floats *)(out + i) = a * cosine - b * sine, *(Floats *)(out + half + i) = b * cosine + a * sine;
  }
  for (int64_t i = whole; i < half; i++) {
    const float a = x[i] * scale, b = x[half + i] * scale;
    out[i] = a * turn[i] - b * turn[half + i], out[half + i] = b * turn[i] + a * turn[half + i];
  }
}

INLINE const float *turn_at(const Attention *o, int64_t position) { return o->rotations ? o->rotations + position * o->size : NULL; }
INLINE float scale_of(const Attention *o) { return LOG2_E / __builtin_sqrtf(o->size); }

// Fills `across` with so many tokens, scaled. `turn` is the first one's.
static void lay_across(const Head *h, const float *tokens, int64_t stride, int64_t count, const float *turn) {
  const int64_t size = h->options->size, room = round_up(size, LANES);
  for (int64_t first = 0; first < count; first += LANES) {
    for (int64_t token = first; token < least(first + LANES, count); token++) {
      fetch(tokens + (token + 8) * stride, size);
      copy_token(tokens + token * stride, turn ? turn + token * size : NULL, scale_of(h->options), size, h->staged + (token - first) * room);
    }
    for (int64_t i = 0; i < size; i += LANES) transpose(h->staged + i, room, h->across + i * QUERIES + first, QUERIES);
  }
}

// `across` times the rows of one of DeBERTa's two tables, for the buckets between two distances.
static void multiply_by_positions(const Head *h, int table, int64_t from, int64_t to, float *out, int64_t stride, int vectors) {
  const Attention *o = h->options;
  const int64_t first = o->buckets[o->farthest + from], last = o->buckets[o->farthest + to];
  const float *rows = o->positions + ((table * o->heads + h->number) * o->bucket_count + first) * o->size;
  multiply((Matrix){rows, last - first + 1, o->size, o->size, 1}, h->across, NULL, out + first * stride, stride, vectors);
}

static void fill_by_key(const Head *h) {
  const int64_t size = h->options->size;
  for (int64_t key = 0; key < h->length; key += QUERIES) {
    const int64_t count = least(QUERIES, h->length - key);
    lay_across(h, h->keys + key * size, size, count, NULL);
    multiply_by_positions(h, 1, 1 - key - count, h->length - 1 - key, h->by_key + key, h->key_stride, (count - 1) / LANES + 1);
  }
}

// The pairs on one diagonal of the scores have one distance, and so one bucket.
static void add_positions(const Head *h, int64_t query, int64_t queries, int64_t key, int64_t keys) {
  for (int64_t diagonal = 1 - keys; diagonal < queries; diagonal++) {
    const int64_t bucket = h->options->buckets[h->options->farthest + query - key + diagonal];
    const float *by_query = h->by_query + bucket * QUERIES, *by_key = h->by_key + bucket * h->key_stride + key;
    const int64_t end = least(queries, keys + diagonal);
    _Pragma("GCC unroll 4") for (int64_t i = most(0, diagonal); i < end; i++)
      h->scores[(i - diagonal) * QUERIES + i] += by_query[i] + by_key[i - diagonal];
  }
}

// The scores, with -inf where a lane's distance lies outside the two bounds. `distance` is the first lane's.
INLINE Floats within(Floats scores, int32_t distance, int32_t lowest, int32_t highest) {
  static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Integers distances = *(const Integers *)lanes + distance;
  const Words kept = (Words)((distances >= lowest) & (distances <= highest));
  return (Floats)(((Words)scores & kept) | ((Words)repeated(-INFINITY) & ~kept));
}

// For x <= 0. Results that would be slow to multiply become 0, and NaN stays.
INLINE Floats share_of(Floats x) { return (Floats)((Words)power_of_two(x) & ~(Words)(x < -60)); }

// For up to QUERIES queries, the first of which is at `position`. The keys and values that they see have been copied.
static void attend(const Head *h, const float *queries, int64_t stride, int64_t position, int64_t count, float *out) {
  const Attention *o = h->options;
  const int64_t size = o->size, last = position + count - 1, vectors = (count - 1) / LANES + 1;
  const int64_t highest = o->window ? o->window - 1 : ANY_DISTANCE, lowest = o->causal ? 0 : -highest;
  const int64_t start = most(0, position - highest), end = least(h->length, last - lowest + 1);
  Floats tops[VECTORS], totals[VECTORS] = {0}, kept[VECTORS];
  UNROLLED(int v = 0; v < VECTORS; v++) tops[v] = repeated(-FLT_MAX);
  lay_across(h, queries, stride, count, turn_at(o, position));
  if (o->positions) multiply_by_positions(h, 0, position - end + 1, last - start, h->by_query, QUERIES, vectors);

  for (int64_t key = start; key < end; key += KEYS) {
    const int64_t keys = least(KEYS, end - key);
    const int masked = position - (key + keys - 1) < lowest || last - key > highest;
    multiply((Matrix){h->keys + key * size, keys, size, size, 1}, h->across, NULL, h->scores, QUERIES, vectors);
    if (o->positions) add_positions(h, position, count, key, keys);
    for (int64_t v = 0; v < vectors; v++) {
      Floats *scores = (Floats *)h->scores + v, top = tops[v], total = {0};
      const int64_t distance = position + v * LANES - key;
      const float *bias = o->bias ? o->bias + h->number * (2 * o->farthest + 1) + o->farthest + distance : NULL;
      for (int64_t i = 0; bias && i < keys; i++) scores[i * VECTORS] += *(const Floats *)(bias - i) * LOG2_E;
      for (int64_t i = 0; masked && i < keys; i++) scores[i * VECTORS] = within(scores[i * VECTORS], distance - i, lowest, highest);
      for (int64_t i = 0; i < keys; i += 2) top = larger(larger(scores[i * VECTORS], scores[least(i + 1, keys - 1) * VECTORS]), top);
      for (int64_t i = 0; i < keys; i++) total += scores[i * VECTORS] = share_of(scores[i * VECTORS] - top);
      kept[v] = share_of(tops[v] - top), totals[v] = totals[v] * kept[v] + total, tops[v] = top;
    }
    multiply((Matrix){h->values + key * size, size, keys, 1, size}, h->scores, key > start ? kept : NULL, h->mixed, QUERIES, vectors);
  }

  const int64_t room = round_up(size, LANES);
  for (int64_t v = 0; v < vectors; v++) {
    const Floats inverses = 1 / totals[v];
    for (int64_t i = 0; i < size; i += LANES) transpose(h->mixed + i * QUERIES + v * LANES, QUERIES, h->staged + i, room);
    for (int64_t lane = 0; lane < least(LANES, count - v * LANES); lane++)
      copy_token(h->staged + lane * room, NULL, inverses[lane], size, out + (v * LANES + lane) * o->heads * size);
  }
}
