// softmax(scale * query * key^T + bias) * value, in float32, over only the keys that a query may see.
//
// safeserve_attention takes texts that lie end to end, and their offsets. safeserve_masked_attention takes torch's mask.
// In a row of packed texts most of that is -inf, so a few queries at a time go from their first key to their last.
#include "head.h"

static void attend(const Head *h, float *scratch) {
  for (int64_t token = 0; token < h->width; token++) {
    const float *key = h->key + token * h->stride, *value = h->value + token * h->stride;
    fetch(key + 8 * h->stride, h->size), fetch(value + 8 * h->stride, h->size);
    copy_token(key, value, token, h->width, h->size, scratch);
  }
  attend_to_copies(h, scratch, 0);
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
