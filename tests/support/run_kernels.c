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
  float *out = numbers(m ? m * n - missing : 0), *balance = numbers(2 * k);
  if (safeserve_linear(x, weight, columns, calls % 4 ? balance : NULL, out, m, n, k, depth, calls % 5 < 2, 1 + m % 3)) abort();
  calls++, free(balance), free(x), free(weight), free(columns), free(out);
}

// Each token sees the others of its text. A text length of 0 hides every token.
static void masked_attention(int64_t rows, int64_t width, int64_t heads, int64_t size, int64_t text) {
  const int64_t count = rows * width * heads * size;
  float *query = numbers(count), *key = numbers(count), *value = numbers(count), *out = numbers(count - missing);
  float *mask = numbers(rows * width * width);
  for (int64_t i = 0; i < rows * width * width; i++)
    if (!text || i / width % width / text != i % width / text) mask[i] = -INFINITY;
  if (safeserve_masked_attention(query, key, value, mask, out, rows, width, heads, size, 0.2, 1 + calls++ % 3)) abort();
  free(query), free(key), free(value), free(mask), free(out);
}

// Two texts, of `width` tokens and of 3.
static void attention(int64_t width, int64_t heads, int64_t size, int64_t biased) {
  const int64_t offsets[] = {0, width, width + 3}, count = offsets[2] * heads * size, farthest = (width > 3 ? width : 3) + 32;
  float *joined = numbers(3 * count), *bias = numbers(heads * (2 * farthest + 1)), *out = numbers(count - missing);
  if (safeserve_attention(joined, offsets, biased ? bias : NULL, out, 2, heads, size, farthest, 1 + calls++ % 3)) abort();
  free(joined), free(bias), free(out);
}

static void norm(int64_t rows, int64_t size) {
  float *x = numbers(rows * size), *residual = numbers(rows * size), *weights = numbers(2 * size);
  if (safeserve_add_and_norm(x, residual, weights, x, rows, size, 1e-12, 1 + calls++ % 3)) abort();
  if (safeserve_rms_norm(x, weights, residual, rows, size, 1e-6) || safeserve_gate(x, residual, rows * size / 16 * 16, 1, 0)) abort();
  free(x), free(residual), free(weights);
}

// Two sequences: one that decodes its first token, and one that adds `count` to `cached`.
static void cached_attention(int64_t cached, int64_t count, int64_t size) {
  const int64_t most = (cached + count + 15) / 16, sequences[] = {0, 1, 0, 1, count, cached}, width = (1 + count) * size;
  int64_t *blocks = calloc(2 * most, sizeof(int64_t));
  for (int64_t i = 0; i < most; i++) blocks[most + i] = most - i;
  float *query = numbers(6 * width), *key = numbers(2 * width), *value = numbers(2 * width), *out = numbers(6 * width - missing);
  float *keys = numbers((most + 1) * 32 * size), *values = numbers((most + 1) * 32 * size), *turns = numbers((cached + count) * size);
  if (safeserve_cached_attention(query, key, value, keys, values, calls % 2 ? turns : NULL, sequences, blocks, out, 2, most, 6, 2,
                                 size, 1 + calls % 3))
    abort();
  calls++, free(blocks), free(query), free(key), free(value), free(out), free(keys), free(values), free(turns);
}

#ifndef _OPENMP
void safeserve_help(int64_t number);
static void *help(void *number) { return safeserve_help((int64_t)number), NULL; }
#endif

int main(int count, char **arguments) {
  missing = count > 1;
#ifndef _OPENMP
  pthread_t helper;
  EACH(number, 1, 2) pthread_create(&helper, NULL, help, (void *)*number);
#endif
  EACH(rows, 1, 7, 300) EACH(size, 1, 15, 16, 33, 384) norm(*rows, *size);
  EACH(width, 1, 2, 5, 6, 7, 16, 17, 31, 32, 33, 65) EACH(heads, 1, 3) EACH(size, 1, 8, 26, 32, 64, 70) EACH(biased, 0, 1)
    attention(*width, *heads, *size, *biased);
  EACH(cached, 0, 15, 16, 70) EACH(count, 1, 2, 7, 33) EACH(size, 2, 26, 64, 80) cached_attention(*cached, *count, *size);
  EACH(m, 0, 1, 2, 3, 4, 5, 6, 7, 11, 13, 50, 300) EACH(n, 1, 15, 33, 63, 64, 65, 130) EACH(k, 16, 48, 400) EACH(depth, 1, 2, 4)
    linear(*m, *n, *k, *depth);
  EACH(rows, 1, 3) EACH(width, 1, 2, 5, 6, 7, 15, 16, 17, 31, 32, 33, 65) EACH(heads, 1, 3) EACH(size, 32, 96) EACH(text, 0, 1, 7, 99)
    masked_attention(*rows, *width, *heads, *size, *text);
  printf("%d", calls);
}
