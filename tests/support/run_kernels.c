// Calls the kernels on buffers of exactly the stated sizes, for the sanitizers to watch, and prints how many calls
// it made. With an argument, each output is one number too short, which the address sanitizer has to notice.
#include <pthread.h>
#include <stdio.h>

#include "kernel.h"

#define EACH(name, ...) for (const int64_t *name = (const int64_t[]){__VA_ARGS__, -1}; *name >= 0; name++)

static int missing, calls;

static float *numbers(int64_t count) {
  float *values = malloc(count * sizeof(float));
  for (int64_t i = 0; i < count; i++) values[i] = rand() / (float)RAND_MAX - 0.5f;
  return values;
}

static void linear(int64_t m, int64_t n, int64_t k, int64_t depth) {
  const int64_t padded = (n + 63) / 64 * 64;
  float *x = numbers(m * k), *weight = numbers(padded * k / depth), *columns = numbers(3 * padded);
  float *out = numbers(m ? m * n - missing : 0), *balance = numbers(2 * k), *times = numbers(m * n);
  if (safeserve_linear(x, calls % 7 < 3 ? times : NULL, weight, columns, calls % 4 ? balance : NULL, out, m, n, k, depth,
                       calls % 5 % 4, 1 + m % 3))
    abort();
  calls++, free(times), free(balance), free(x), free(weight), free(columns), free(out);
}

// Two texts, of `width` tokens and of 3. The kinds are: plain; a bias; DeBERTa's positions; causal with a window.
static void attention(int64_t width, int64_t heads, int64_t size, int64_t kind) {
  const Span spans[] = {{0, width}, {width, 3}};
  const int64_t count = (width + 3) * heads * size, longest = most(width, 3), farthest = longest + (kind == 1 ? 16 : 0);
  float *joined = numbers(3 * count), *bias = numbers(heads * (2 * farthest + 1)), *out = numbers(count - missing);
  float *turns = numbers(longest * size), *positions = numbers(2 * heads * 20 * size);
  int64_t *buckets = malloc((2 * farthest + 1) * sizeof(int64_t));
  for (int64_t i = 0; i <= 2 * farthest; i++) buckets[i] = least(19, most(0, i - farthest + 10));
  const Attention options = {size % 2 ? NULL : turns, kind == 1 ? bias : NULL, kind == 2 ? positions : NULL, buckets,
                             heads, heads, size, kind == 3, kind == 3 ? 9 : 0, farthest, 20};
  const int64_t row = heads * size;
  if (safeserve_attention(&options, joined, joined + row, joined + 2 * row, spans, NULL, out, 3 * row, 3 * row, 2, 0, heads,
                          1 + calls++ % 3))
    abort();
  free(joined), free(bias), free(out), free(turns), free(positions), free(buckets);
}

static void norm(int64_t rows, int64_t size) {
  float *x = numbers(rows * size), *residual = numbers(rows * size), *weights = numbers(2 * size);
  if (safeserve_layer_norm(x, rows % 2 ? residual : NULL, weights, x, rows, size, 1e-12, 1 + calls++ % 3)) abort();
  if (safeserve_rms_norm(x, weights, residual, rows, size, 1e-6)) abort();
  free(x), free(residual), free(weights);
}

// Two sequences: one that decodes its first token, and one that adds `count` to `cached`.
static void cached_attention(int64_t cached, int64_t count, int64_t size) {
  const int64_t most = (cached + count + 15) / 16, width = (1 + count) * size;
  const Span spans[] = {{0, 1, 0}, {1, count, cached}};
  int64_t *blocks = calloc(2 * most, sizeof(int64_t));
  for (int64_t i = 0; i < most; i++) blocks[most + i] = most - i;
  float *query = numbers(6 * width), *key = numbers(2 * width), *value = numbers(2 * width), *out = numbers(6 * width - missing);
  float *keys = numbers((most + 1) * 32 * size), *values = numbers((most + 1) * 32 * size), *turns = numbers((cached + count) * size);
  const Attention options = {calls % 2 ? turns : NULL, .heads = 6, .key_heads = 2, .size = size, .causal = 1, .window = calls % 5};
  const Cache cache = {keys, values, blocks, most};
  if (safeserve_attention(&options, query, key, value, spans, &cache, out, 6 * size, 2 * size, 2, 0, 6, 1 + calls % 3)) abort();
  calls++, free(blocks), free(query), free(key), free(value), free(out), free(keys), free(values), free(turns);
}

void safeserve_help(int64_t number);
static void *help(void *number) { return safeserve_help((int64_t)number), NULL; }

int main(int count, char **arguments) {
  missing = count > 1;
  safeserve_use_variant(2);
  pthread_t helper;
  EACH(number, 1, 2) pthread_create(&helper, NULL, help, (void *)*number);
  EACH(rows, 1, 7, 300) EACH(size, 1, 15, 16, 33, 384) norm(*rows, *size);
  EACH(width, 1, 2, 5, 6, 7, 16, 17, 31, 32, 33, 65, 200) EACH(heads, 1, 3) EACH(size, 1, 8, 26, 64, 70) EACH(kind, 0, 1, 2, 3)
    attention(*width, *heads, *size, *kind);
  EACH(cached, 0, 15, 16, 70) EACH(count, 1, 2, 7, 33) EACH(size, 2, 26, 64, 80) cached_attention(*cached, *count, *size);
  EACH(m, 0, 1, 2, 3, 4, 5, 6, 7, 11, 13, 50, 300) EACH(n, 1, 15, 33, 63, 64, 65, 130) EACH(k, 16, 48, 192, 384) EACH(depth, 1, 2, 4)
    linear(*m, *n, *k, *depth);
  printf("%d", calls);
}
