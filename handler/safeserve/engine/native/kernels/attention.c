// Attention in float32 for texts that lie end to end, each of which sees only itself. A generator's texts also add their
// keys and values to the KV cache, and see those that are there. on_numpy.py has the specification.
#include "head.h"

enum { BLOCK = 16 };  // slots, as in kv_cache.py

typedef struct {
  const Attention *options;
  const float *query, *key, *value;
  int64_t query_stride, key_stride;
  const Span *spans;
  const Cache *cache;
  float *out;
  int64_t texts, first_head, longest, pieces;
} Step;

// Where a token's key or value begins in the cache.
INLINE int64_t place(const Step *p, int64_t text, int64_t position, int64_t key_head) {
  const int64_t slot = p->cache->blocks[text * p->cache->most_blocks + position / BLOCK] * BLOCK + position % BLOCK;
  return (slot * p->options->key_heads + key_head) * p->options->size;
}

INLINE int64_t first_seen(const Step *p, int64_t text) {
  return p->options->window ? most(0, p->spans[text].cached - p->options->window + 1) : 0;
}

// Copies a new token's key, rotated, and its value.
INLINE void copy_new(const Step *p, Span span, int64_t token, int64_t key_head, float *key, float *value) {
  const int64_t size = p->options->size, at = (span.first + token) * p->key_stride + key_head * size;
  fetch(p->key + at + 8 * p->key_stride, size), fetch(p->value + at + 8 * p->key_stride, size);
  copy_token(p->key + at, turn_at(p->options, span.cached + token), 1, size, key);
  copy_token(p->value + at, NULL, 1, size, value);
}

static void add_to_cache(const Step *p) {
  for (int64_t text = 0; text < p->texts; text++)
    for (int64_t token = 0; token < p->spans[text].count; token++)
      for (int64_t key_head = 0; key_head < p->options->key_heads; key_head++) {
        const int64_t at = place(p, text, p->spans[text].cached + token, key_head);
        copy_new(p, p->spans[text], token, key_head, p->cache->keys + at, p->cache->values + at);
      }
}

static void gather(const Step *p, int64_t text, int64_t key_head, const Head *h) {
  const int64_t size = p->options->size;
  for (int64_t position = first_seen(p, text); position < h->length; position++) {
    float *key = h->keys + position * size, *value = h->values + position * size;
    if (p->cache) {
      const int64_t at = place(p, text, position, key_head);
      copy_token(p->cache->keys + at, NULL, 1, size, key), copy_token(p->cache->values + at, NULL, 1, size, value);
    } else {
      copy_new(p, p->spans[text], position, key_head, key, value);
    }
  }
}

// For a single query, copying the keys out of the cache would cost more than the products do.
static void attend_in_cache(const Step *p, int64_t text, int64_t key_head, const Head *h, const float *given, float *out) {
  const int64_t size = p->options->size, whole = size / LANES * LANES, start = first_seen(p, text), count = h->length - start;
  float *query = h->across, *scores = h->keys, top = -FLT_MAX;  // The values' room follows, so a whole vector fits.
  copy_token(given, turn_at(p->options, h->length - 1), scale_of(p->options), size, query);
  for (int64_t seen = 0; seen < count; seen++) {
    const int64_t at = place(p, text, start + seen, key_head);
    const float *key = p->cache->keys + at;
    Floats sums = {0};
    fetch(p->cache->values + at, size);
    for (int64_t i = 0; i < whole; i += LANES) sums += *(const Floats *)(query + i) * *(const Floats *)(key + i);
    float sum = across(sums, 0);
    for (int64_t i = whole; i < size; i++) sum += query[i] * key[i];
    scores[seen] = sum;
    if (sum > top) top = sum;
  }
  Floats totals = {0};
  for (int64_t seen = 0; seen < count; seen += LANES) {
    Floats *some = (Floats *)(scores + seen);
    totals += *some = share_of(within(*some, seen, 0, count - 1) - top);
  }
  const float inverse = 1 / across(totals, 0);
  int64_t i = 0;
  for (; i + 4 * LANES <= size; i += 4 * LANES) {
    Floats sums[4] = {0};
    for (int64_t seen = 0; seen < count; seen++) {
      const Floats *value = (const Floats *)(p->cache->values + place(p, text, start + seen, key_head) + i);
      UNROLLED(int v = 0; v < 4; v++) sums[v] += scores[seen] * value[v];
    }
    UNROLLED(int v = 0; v < 4; v++) ((Floats *)(out + i))[v] = sums[v] * inverse;
  }
  memset(out + i, 0, (size - i) * sizeof(float));
  for (int64_t seen = 0; i < size && seen < count; seen++) {
    const float *value = p->cache->values + place(p, text, start + seen, key_head), weight = scores[seen] * inverse;
    for (int64_t rest = i; rest < whole; rest += LANES) *(Floats *)(out + rest) += weight * *(const Floats *)(value + rest);
    for (int64_t rest = whole; rest < size; rest++) out[rest] += weight * value[rest];
  }
}

// An item is a piece of one head of one text. They go head by head, so that the threads share a long text evenly.
static int attend_in_texts(const void *context, int64_t from, int64_t to) {
  const Step *p = context;
  const Attention *o = p->options;
  Head h = make_room(o, p->longest);
  if (!h.staged) return 1;
  for (int64_t item = from, gathered = -1; item < to; item++) {
    const int64_t piece = item % p->pieces, text = item / p->pieces % p->texts;
    const Span span = p->spans[text];
    h.number = p->first_head + item / p->pieces / p->texts, h.length = span.cached + span.count;
    const int64_t key_head = h.number / (o->heads / o->key_heads);
    const float *query = p->query + span.first * p->query_stride + h.number * o->size;
    float *out = p->out + (span.first * o->heads + h.number) * o->size;
    if (piece * QUERIES >= span.count) continue;
    if (p->cache && span.count == 1) {
      attend_in_cache(p, text, key_head, &h, query, out), gathered = -1;
      continue;
    }
    if (gathered != key_head * p->texts + text) {
      gather(p, text, key_head, &h), gathered = key_head * p->texts + text;
      if (o->positions) fill_by_key(&h);
    }
    for (int64_t token = piece * QUERIES; token < span.count; token += p->pieces * QUERIES)
      attend(&h, query + token * p->query_stride, p->query_stride, span.cached + token, least(QUERIES, span.count - token),
             out + token * o->heads * o->size);
  }
  free(h.staged);
  return 0;
}

int safeserve_attention(const Attention *options, const float *query, const float *key, const float *value, const Span *spans,
                        const Cache *cache, float *out, int64_t query_stride, int64_t key_stride, int64_t texts,
                        int64_t first_head, int64_t heads, int64_t threads) {
  Step p = {options, query, key, value, query_stride, key_stride, spans, cache, out, texts, first_head};
  for (int64_t text = 0; text < texts; text++) p.longest = most(p.longest, spans[text].cached + spans[text].count);
  p.pieces = heads * texts < 2 * threads && p.longest > QUERIES ? threads : 1;
  if (cache && !first_head) add_to_cache(&p);
  return safeserve_parallel(attend_in_texts, &p, heads * texts * p.pieces, threads);
}
