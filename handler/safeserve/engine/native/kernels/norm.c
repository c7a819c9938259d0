// LayerNorm and RMSNorm, a row at a time.
#include "kernel.h"

enum { FEW_NUMBERS = 16384 };  // Sharing fewer costs more than it saves.

typedef struct {
  const float *x, *plus, *gains, *shifts;
  float *out;
  int64_t size;
  float epsilon;
} Norm;

static int norm_rows(const void *context, int64_t from, int64_t to) {
  const Norm p = *(const Norm *)context;
  const int64_t whole = p.size / LANES * LANES;
  for (int64_t row = from; row < to; row++) {
    const float *x = p.x + row * p.size, *plus = p.plus ? p.plus + row * p.size : NULL;
    float *out = p.out + row * p.size;
    Floats sums = {0}, squares = {0};
    for (int64_t i = 0; i < whole; i += LANES)
      sums += *(Floats *)(out + i) = *(const Floats *)(x + i) + (plus ? *(const Floats *)(plus + i) : (Floats){0});
    float sum = across(sums, 0);
    for (int64_t i = whole; i < p.size; i++) sum += out[i] = x[i] + (plus ? plus[i] : 0);
    const float mean = sum / p.size;

    for (int64_t i = 0; i < whole; i += LANES) squares += (*(Floats *)(out + i) - mean) * (*(Floats *)(out + i) - mean);
    float spread = across(squares, 0);
    for (int64_t i = whole; i < p.size; i++) spread += (out[i] - mean) * (out[i] - mean);
    const float inverse = 1 / __builtin_sqrtf(spread / p.size + p.epsilon);

    for (int64_t i = 0; i < whole; i += LANES)
      *(Floats *)(out + i) = (*(Floats *)(out + i) - mean) * inverse * *(const Floats *)(p.gains + i) + *(const Floats *)(p.shifts + i);
    for (int64_t i = whole; i < p.size; i++) out[i] = (out[i] - mean) * inverse * p.gains[i] + p.shifts[i];
  }
  return 0;
}

// `plus` may be NULL, and `out` may be `x`. `weights` is [2, size]: the gains, and the shifts.
int safeserve_layer_norm(const float *x, const float *plus, const float *weights, float *out, int64_t rows, int64_t size,
                         double epsilon, int64_t threads) {
  const Norm p = {x, plus, weights, weights + size, out, size, epsilon};
  return safeserve_parallel(norm_rows, &p, rows, rows * size < FEW_NUMBERS ? 1 : threads);
}

int safeserve_rms_norm(const float *x, const float *gains, float *out, int64_t rows, int64_t size, double epsilon) {
  const int64_t whole = size / LANES * LANES;
  for (; rows--; x += size, out += size) {
    Floats squares = {0};
    for (int64_t i = 0; i < whole; i += LANES) squares += *(const Floats *)(x + i) * *(const Floats *)(x + i);
    float sum = across(squares, 0);
    for (int64_t i = whole; i < size; i++) sum += x[i] * x[i];
    const float inverse = 1 / __builtin_sqrtf(sum / size + (float)epsilon);
    for (int64_t i = 0; i < whole; i += LANES) *(Floats *)(out + i) = *(const Floats *)(x + i) * inverse * *(const Floats *)(gains + i);
    for (int64_t i = whole; i < size; i++) out[i] = x[i] * inverse * gains[i];
  }
  return 0;
}
