// softmax(scale * query * key^T + mask) * value, in float32, over only the keys that the mask leaves.
//
// In a row of packed texts most of the mask is -inf. So a few queries at a time go from their first key to their last.
#include <float.h>
#include <math.h>

#include "kernel.h"

enum { ROWS = 6, COLUMNS = 2 * LANES };

typedef struct {
  const float *query, *key, *value;  // one head's, a token every `stride`
  const float *mask;                 // [width, padded], with -inf after the last key
  const int64_t *spans;              // for each ROWS queries, their first key and the one after their last
  float *out;
  int64_t width, padded, stride, size;
  float scale;
} Head;

// sums[r] = sum over i of a[r][i] * b[i], where b has a row of COLUMNS every `stride`.
INLINE void multiply(const float *a[ROWS], const float *b, int64_t stride, int64_t from, int64_t to, Floats sums[ROWS][2]) {
  UNROLLED(int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = (Floats){0};
  for (int64_t i = from; i < to; i++) {
    const Floats *row = (const Floats *)(b + i * stride);
    UNROLLED(int r = 0; r < ROWS; r++) UNROLLED(int v = 0; v < 2; v++)
      sums[r][v] = X86(fmadd_ps)(X86(set1_ps)(a[r][i]), row[v], sums[r][v]);
  }
}

// For x <= 0: 2^n times Taylor's series of the remainder. Results that would be slow to multiply become 0. NaN stays.
INLINE Floats exponential(Floats x) {
  Floats n = X86(cvtepi32_ps)(X86(cvtps_epi32)(x * 1.44269504f)), rest = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = rest * (1.f / 720) + 1.f / 120;
  series = (((series * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f) * rest * rest + rest + 1;
  Floats power = (Floats)(((Words)X86(cvtps_epi32)(n) + 127) << 23);
  return (Floats)((Words)(series * power) & ~(Words)(x < -60));
}

// A head's tokens lie too far apart for the CPU to fetch the next by itself.
INLINE void fetch(const Head *h, const float *tokens, int64_t token) {
  for (int64_t i = 0; i < h->size; i += 16) __builtin_prefetch(tokens + token * h->stride + i);
}

// `scratch` takes the keys, transposed; the values, side by side; and the scores of ROWS queries.
static void attend(const Head *h, float *scratch) {
  const int64_t size = h->size, padded = h->padded;
  float *keys = scratch, *values = keys + size * padded, *scores = values + size * padded;
  for (int64_t token = 0; token < h->width; token++) {
    const float *key = h->key + token * h->stride;
    fetch(h, h->key, token + 8), fetch(h, h->value, token + 8);
    UNROLLED(int64_t i = 0; i < size; i++) keys[i * padded + token] = key[i];
    for (int64_t i = 0; i < size; i += LANES) *(Floats *)(values + token * size + i) = *(const Floats *)(h->value + token * h->stride + i);
  }
  for (int64_t row = 0; row < h->width; row += ROWS) {
    const int64_t first = h->spans[row / ROWS * 2], end = h->spans[row / ROWS * 2 + 1], start = first / LANES * LANES;
    const float *queries[ROWS], *masks[ROWS], *weights[ROWS];
    Floats sums[ROWS][2], tops[ROWS];
    float shares[ROWS];
    UNROLLED(int r = 0; r < ROWS; r++) {
      int64_t token = row + r < h->width ? row + r : row;
      queries[r] = h->query + token * h->stride, masks[r] = h->mask + token * padded, weights[r] = scores + r * padded;
      tops[r] = X86(set1_ps)(-FLT_MAX);
      fetch(h, h->query, token + ROWS), fetch(h, h->out, token);
    }
    for (int64_t column = start; column < end; column += COLUMNS) {
      multiply(queries, keys + column, padded, 0, size, sums);
      UNROLLED(int r = 0; r < ROWS; r++) UNROLLED(int v = 0; v < 2; v++) {
        Floats score = sums[r][v] * h->scale + ((const Floats *)(masks[r] + column))[v];
        ((Floats *)(scores + r * padded + column))[v] = score, tops[r] = X86(max_ps)(score, tops[r]);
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
      multiply(weights, values + column, size, first, end, sums);
      UNROLLED(int r = 0; r < ROWS; r++) UNROLLED(int v = 0; v < 2; v++)
        if (row + r < h->width) ((Floats *)(h->out + (row + r) * h->stride + column))[v] = sums[r][v] * shares[r];
    }
  }
}

static void read_mask(const float *mask, int64_t width, int64_t padded, float *copy, int64_t *spans) {
  for (int64_t token = 0; token < width; token++, mask += width, copy += padded) {
    int64_t first = 0, end = width, *span = spans + token / ROWS * 2;
    while (first < width && mask[first] == -INFINITY) first++;
    while (end > 0 && mask[end - 1] == -INFINITY) end--;
    if (token % ROWS == 0 || first < span[0]) span[0] = first;
    if (token % ROWS == 0 || end > span[1]) span[1] = end;
    memcpy(copy, mask, width * sizeof(float));
    for (int64_t column = width; column < padded; column++) copy[column] = -INFINITY;
  }
}

// The mask is [rows, width, width], and the others [rows, width, heads, size], where size is a multiple of 32.
// Returns nonzero if memory ran out.
int safeserve_attention(const float *query, const float *key, const float *value, const float *mask, float *out,
                        int64_t rows, int64_t width, int64_t heads, int64_t size, double scale, int64_t threads) {
  // An odd number of cache lines, so that a column's do not compete for one place in the cache.
  const int64_t padded = ((width + COLUMNS + 15) / 16 | 1) * 16, own = (2 * size + ROWS) * padded, stride = heads * size;
  const int64_t tiles = width / ROWS + 1, floats = rows * width * padded + threads * own;
  float *block = aligned_alloc(64, floats * sizeof(float) + (rows * tiles / 4 + 1) * 64);
  if (!block) return 1;
  int64_t *spans = (int64_t *)(block + floats);
#pragma omp parallel num_threads(threads)
  {
    float *scratch = memset(block + rows * width * padded + omp_get_thread_num() * own, 0, own * sizeof(float));
#pragma omp for
    for (int64_t row = 0; row < rows; row++)
      read_mask(mask + row * width * width, width, padded, block + row * width * padded, spans + 2 * row * tiles);
#pragma omp for collapse(2) nowait
    for (int64_t row = 0; row < rows; row++)
      for (int64_t head = 0; head < heads; head++) {
        const int64_t at = row * width * stride + head * size;
        const Head h = {query + at, key + at, value + at, block + row * width * padded, spans + 2 * row * tiles,
                        out + at,   width,    padded,     stride,                       size, scale};
        attend(&h, scratch);
      }
  }
  free(block);
  return 0;
}

int32_t aoti_torch_cpu_masked_attention(void *query, void *key, void *value, void *mask, double scale, void **out) {
  const int64_t *shape = sizes(query);
  return allocate(4, shape, out) || safeserve_attention(data(query), data(key), data(value), data(mask), data(*out),
                                                        shape[0], shape[1], shape[2], shape[3], scale, omp_get_max_threads());
}
