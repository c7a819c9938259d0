// x = x * sigmoid(a * x + b * x^3) * times. SiLU and GPT-2's GELU both have this form.
#include "kernel.h"

// `count` is a multiple of 16, and `times` may be NULL.
int safeserve_gate(float *x, const float *times, int64_t count, double a, double b) {
  const float linear = a * -1.44269504, cubic = b * -1.44269504;  // for powers of 2
  for (int64_t i = 0; i < count; i += LANES) {
    const Floats some = *(Floats *)(x + i), exponent = some * (linear + cubic * some * some);
    Floats gated = some / (1 + power_of_two(larger(repeated(-60), smaller(repeated(60), exponent))));
    if (times) gated *= *(const Floats *)(times + i);
    *(Floats *)(x + i) = gated;
  }
  return 0;
}
