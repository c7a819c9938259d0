// A generator's attention. Each sequence adds its new keys and values to the KV cache, and attends to its own alone.
#include "head.h"

enum { BLOCK = 16 };  // slots, as in kv_cache.py

typedef struct {
  int64_t first, count, cached;  // its first token in this step, its tokens in it, and those before them
} Sequence;

typedef struct {
  float *query, *keys, *values, *out;
  const Sequence *sequences;
  const int64_t *blocks;
  int64_t count, most_blocks, heads, key_heads, size, longest;
} Step;

// Where a token's key or value begins in the cache.
INLINE int64_t place(const Step *p, int64_t sequence, int64_t position, int64_t key_head) {
  const int64_t slot = p->blocks[sequence * p->most_blocks + position / BLOCK] * BLOCK + position % BLOCK;
  return (slot * p->key_heads + key_head) * p->size;
}

// `turn` has the cosines and then the sines. `out` may be `x`.
INLINE void rotate(const float *x, const float *turn, int64_t size, float *out) {
  const int64_t half = size / 2, whole = half / LANES * LANES;
  for (int64_t i = 0; i < whole; i += LANES) {
    const Floats a = *(const Floats *)(x + i), b = *(const Floats *)(x + half + i);
    const Floats cosine = *(const Floats *)(turn + i), sine = *(const Floats *)(turn + half + i);
    *(Floats *)(out + i) = a * cosine - b * sine, *(Floats *)(out + half + i) = b * cosine + a * sine;
  }
  for (int64_t i = whole; i < half; i++) {
    const float a = x[i], b = x[half + i];
    out[i] = a * turn[i] - b * turn[half + i], out[half + i] = b * turn[i] + a * turn[half + i];
  }
}

static void store(const Step *p, const float *key, const float *value, const float *rotations) {
  const int64_t size = p->size, width = p->key_heads * size;
  for (int64_t sequence = 0; sequence < p->count; sequence++)
    for (int64_t i = 0; i < p->sequences[sequence].count; i++) {
      const int64_t token = p->sequences[sequence].first + i, position = p->sequences[sequence].cached + i;
      const int64_t at = place(p, sequence, position, 0);
      memcpy(p->keys + at, key + token * width, width * sizeof(float));
      memcpy(p->values + at, value + token * width, width * sizeof(float));
      if (!rotations) continue;
      const float *turn = rotations + position * size;
      float *query = p->query + token * p->heads * size;
      for (int64_t head = 0; head < p->heads; head++) rotate(query + head * size, turn, size, query + head * size);
      for (float *each = p->keys + at; each < p->keys + at + width; each += size) rotate(each, turn, size, each);
    }
}

// For a single query, copying the keys would cost more than the products do.
static void attend_in_place(const Step *p, int64_t sequence, int64_t key_head, const float *query, float *out, float *scores) {
  const int64_t size = p->size, whole = size / LANES * LANES, length = p->sequences[sequence].cached + 1;
  const float scale = 1 / __builtin_sqrtf(size);
  float top = -FLT_MAX;
  for (int64_t position = 0; position < length; position++) {
    const int64_t at = place(p, sequence, position, key_head);
    Floats sums = {0};
    fetch(p->values + at, size);
    for (int64_t i = 0; i < whole; i += LANES) sums += *(const Floats *)(query + i) * *(const Floats *)(p->keys + at + i);
    float sum = across(sums, 0);
    for (int64_t i = whole; i < size; i++) sum += query[i] * p->keys[at + i];
    scores[position] = sum * scale;
    if (scores[position] > top) top = scores[position];
  }
  Floats totals = {0};
  for (int64_t position = 0; position < length; position += LANES) {
    Floats *some = (Floats *)(scores + position);
    totals += *some = exponential(cut_off(*some, position, length) - top);
  }
  const float share = 1 / across(totals, 0);
  int64_t i = 0;
  for (; i + 4 * LANES <= size; i += 4 * LANES) {
    Floats sums[4] = {0};
    for (int64_t position = 0; position < length; position++) {
      const Floats *value = (const Floats *)(p->values + place(p, sequence, position, key_head) + i);
      UNROLLED(int v = 0; v < 4; v++) sums[v] += scores[position] * value[v];
    }
    UNROLLED(int v = 0; v < 4; v++) ((Floats *)(out + i))[v] = sums[v] * share;
  }
  memset(out + i, 0, (size - i) * sizeof(float));
  for (int64_t position = 0; i < size && position < length; position++) {
    const float *value = p->values + place(p, sequence, position, key_head), weight = scores[position] * share;
    for (int64_t rest = i; rest < whole; rest += LANES) *(Floats *)(out + rest) += weight * *(const Floats *)(value + rest);
    for (int64_t rest = whole; rest < size; rest++) out[rest] += weight * value[rest];
  }
}

// An item is one head of one sequence. Heads that share their keys follow each other, and share one copy.
static int attend_in_sequences(const void *context, int64_t from, int64_t to) {
  const Step *p = context;
  const int64_t size = p->size, groups = p->heads / p->key_heads, stride = p->heads * size;
  float *scores = malloc((p->longest + LANES) * sizeof(float)), *scratch = NULL;
  int failed = !scores;
  for (int64_t item = from; !failed && item < to; item++) {
    const int64_t key_head = item / groups / p->count, sequence = item / groups % p->count;
    const Sequence s = p->sequences[sequence];
    const int64_t at = s.first * stride + (key_head * groups + item % groups) * size, length = s.cached + s.count;
    if (s.count == 1) {
      attend_in_place(p, sequence, key_head, p->query + at, p->out + at, scores);
      continue;
    }
    if ((failed = !scratch && !(scratch = make_scratch(p->longest, size)))) break;
    for (int64_t position = 0; (item == from || item % groups == 0) && position < length; position++) {
      const int64_t cell = place(p, sequence, position, key_head);
      copy_token(p->keys + cell, p->values + cell, position, length, size, scratch);
    }
    const Head h = {p->query + at, NULL, NULL, p->out + at, NULL, NULL, length, size, stride, stride, 0,
                    1 / __builtin_sqrtf(size), s.cached};
    attend_to_copies(&h, scratch, 1);
  }
  free(scores), free(scratch);
  return failed;
}

// `query` and `out` are [tokens, heads, size], `key` and `value` [tokens, key_heads, size], and the cache's `keys` and
// `values` [slots, key_heads, size]. `sequences` is [count, 3], and `blocks` [count, most_blocks]. `rotations` is NULL, or
// [positions, size]. It changes `query`, and returns nonzero if memory ran out.
int safeserve_cached_attention(float *query, const float *key, const float *value, float *keys, float *values,
                               const float *rotations, const int64_t *sequences, const int64_t *blocks, float *out,
                               int64_t count, int64_t most_blocks, int64_t heads, int64_t key_heads, int64_t size,
                               int64_t threads) {
  const Step p = {query, keys, values, out, (const Sequence *)sequences, blocks, count, most_blocks, heads, key_heads, size,
                  most_blocks * BLOCK};
  store(&p, key, value, rotations);
  return safeserve_parallel(attend_in_sequences, &p, heads * count, threads);
}
