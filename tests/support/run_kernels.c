// Calls both kernels on buffers of exactly the stated sizes, for the sanitizers to watch, and prints how many calls
// it made. With an argument, each output is one number too short, which the address sanitizer has to notice.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int safeserve_linear(const float *, const void *, const float *, float *, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);
int safeserve_attention(const float *, const float *, const float *, const float *, float *, int64_t, int64_t, int64_t, int64_t,
                        double, int64_t);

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
  float *out = numbers(m ? m * n - missing : 0);
  if (safeserve_linear(x, weight, columns, out, m, n, padded, k, depth, 1 + calls++ % 3)) abort();
  free(x), free(weight), free(columns), free(out);
}

// Each token sees the others of its text. A text length of 0 hides every token.
static void attention(int64_t rows, int64_t width, int64_t heads, int64_t size, int64_t text) {
  const int64_t count = rows * width * heads * size;
  float *query = numbers(count), *key = numbers(count), *value = numbers(count), *out = numbers(count - missing);
  float *mask = numbers(rows * width * width);
  for (int64_t i = 0; i < rows * width * width; i++)
    if (!text || i / width % width / text != i % width / text) mask[i] = -INFINITY;
  if (safeserve_attention(query, key, value, mask, out, rows, width, heads, size, 0.2, 1 + calls++ % 3)) abort();
  free(query), free(key), free(value), free(mask), free(out);
}

int main(int count, char **arguments) {
  missing = count > 1;
  EACH(m, 0, 1, 2, 3, 4, 5, 6, 7, 11, 13, 50, 300) EACH(n, 1, 15, 33, 63, 64, 65, 130) EACH(k, 16, 48, 400) EACH(depth, 1, 2, 4)
    linear(*m, *n, *k, *depth);
  EACH(rows, 1, 3) EACH(width, 1, 2, 5, 6, 7, 15, 16, 17, 31, 32, 33, 65) EACH(heads, 1, 3) EACH(size, 32, 96) EACH(text, 0, 1, 7, 99)
    attention(*rows, *width, *heads, *size, *text);
  printf("%d", calls);
}
