// What the kernels share: vectors as wide as the CPU has, in AVX-512, AVX2 or NEON, and a loop over several threads.
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4 };
#elif defined(__AVX512BW__)
#include <immintrin.h>
enum { LANES = 16 };
#define X86(name) _mm512_##name
typedef __m512i Bits;
#else
#include <immintrin.h>
enum { LANES = 8 };
#define X86(name) _mm256_##name
typedef __m256i Bits;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32") for

// `larger` and `smaller` keep a NaN in their second argument.
#ifdef __aarch64__
INLINE Floats repeated(float value) { return vdupq_n_f32(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
#else
INLINE Floats repeated(float value) { return X86(set1_ps)(value); }
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return X86(fmadd_ps)(a, b, sum); }
INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return X86(min_ps)(a, b); }
#endif

// The lanes of `a` and `b` by turns, from their first halves or from their second.
INLINE Floats zip(Floats a, Floats b, int second) {
#if defined(__aarch64__)
  return second ? vzip2q_f32(a, b) : vzip1q_f32(a, b);
#elif defined(__AVX512BW__)
  const Integers lanes = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return _mm512_permutex2var_ps(a, (Bits)(lanes + 8 * second), b);
#else
  const __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  return second ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
#endif
}

// Each lane changes places with the one that is `distance` away, which is a power of 2.
INLINE Floats swapped(Floats x, int distance) {
#if defined(__aarch64__)
  return distance == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2);
#else
  if (distance == 1) return X86(permute_ps)(x, 0xb1);
  if (distance == 2) return X86(permute_ps)(x, 0x4e);
#ifdef __AVX512BW__
  return distance == 4 ? _mm512_shuffle_f32x4(x, x, 0xb1) : _mm512_shuffle_f32x4(x, x, 0x4e);
#else
  return _mm256_permute2f128_ps(x, x, 1);
#endif
#endif
}

// The largest of the lanes, or their sum.
INLINE float across(Floats values, int largest) {
#if defined(__aarch64__)
  return largest ? vmaxvq_f32(values) : vaddvq_f32(values);
#elif defined(__AVX512BW__)
  return largest ? _mm512_reduce_max_ps(values) : _mm512_reduce_add_ps(values);
#else
  __m128 found = _mm256_castps256_ps128(values);
  UNROLLED(int turn = 0; turn < 3; turn++) {
    __m128 other = _mm256_extractf128_ps(values, 1);
    if (turn == 1) other = _mm_movehl_ps(found, found);
    if (turn == 2) other = _mm_movehdup_ps(found);
    if (largest) found = _mm_max_ps(found, other);
    else found += other;
  }
  return found[0];
#endif
}

// For exponents from -126 to 126, to within 2e-7: 2 to the nearest whole number, times a polynomial of the rest.
INLINE Floats power_of_two(Floats exponent) {
  // Adding this leaves the whole number in the last bits, with the offset that a float's exponent has.
  const float shift = 0x1.8p23f + 127;
  const Floats shifted = exponent + shift, rest = exponent - (shifted - shift);
  const Floats series = (((rest * 0.00132186925f + 0.00967173488f) * rest + 0.0555089337f) * rest + 0.240222374f) * rest;
  return ((series + 0.693146855f) * rest + 1) * (Floats)((Words)shifted << 23);
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t round_up(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple * multiple; }

// Does the items from `from` up to `to`. It returns nonzero if memory ran out.
typedef int Task(const void *context, int64_t from, int64_t to);

// Shares `count` items among the threads, and returns nonzero if any task did.
int safeserve_parallel(Task *task, const void *context, int64_t count, int64_t threads);

enum { NO_ACTIVATION, GELU, GELU_TANH, SILU };

// Those of families/operations.py. A table may be NULL, and `window` 0.
typedef struct {
  const float *rotations;  // [positions, size]
  const float *bias;       // [heads, 2 * farthest + 1], where `farthest` exceeds the longest text by 16
  const float *positions;  // [2, heads, bucket_count, size]. It needs a key head for each head, and no cache.
  const int64_t *buckets;  // [2 * farthest + 1], never falling
  int64_t heads, key_heads, size, causal, window, farthest, bucket_count;
} Attention;

typedef struct {
  int64_t first, count, cached;  // a text's first token in this step, its tokens in it, and those before them
} Span;

typedef struct {
  float *keys, *values;   // [slots, key_heads, size]
  const int64_t *blocks;  // [texts, most_blocks]
  int64_t most_blocks;
} Cache;

// Has linear layers of these depths, a sum of 2 and 4, run through bytes.h or winograd.h. It returns those that can.
int64_t safeserve_use_variant(int64_t depths);

// Each of these returns nonzero if memory ran out.
int safeserve_linear(const float *x, const float *times, const void *weight, const float *columns, const float *balance,
                     float *out, int64_t m, int64_t n, int64_t k, int64_t depth, int64_t activation, int64_t threads);
// It does `heads` heads from `first_head` on. `out` is [tokens, options->heads, size], and `cache` may be NULL.
int safeserve_attention(const Attention *options, const float *query, const float *key, const float *value, const Span *spans,
                        const Cache *cache, float *out, int64_t query_stride, int64_t key_stride, int64_t texts,
                        int64_t first_head, int64_t heads, int64_t threads);
int safeserve_layer_norm(const float *x, const float *plus, const float *weights, float *out, int64_t rows, int64_t size,
                         double epsilon, int64_t threads);
int safeserve_rms_norm(const float *x, const float *gains, float *out, int64_t rows, int64_t size, double epsilon);
