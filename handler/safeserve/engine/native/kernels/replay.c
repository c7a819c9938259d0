// Runs a forward pass that recording.py has written down, so that a short text does not wait for Python between kernels.
#include "kernel.h"

enum { LOOK_UP, TAKE, LINEAR, ADD, LAYER_NORM, RMS_NORM, ATTENTION };
enum { NO_MEMORY = 1, OUT_OF_RANGE };

// A matrix with a row for each token. In the arena, every column has room for `room` rows.
typedef struct {
  int64_t place;  // the columns before it in the arena, or -1 for none
  int64_t first, width, stride;  // It may be a part of each row.
} Operand;

typedef struct {
  int64_t kind, picked;  // If picked, it has rows only for the wanted tokens.
  Operand out, x, second, third;
  const void *weights[3];
  int64_t numbers[2];
  double epsilon;
} Instruction;

typedef struct {
  float *arena;
  int64_t room, tokens, picked;
  const int64_t *indices[4];  // the ids, the positions, the token types, and the wanted tokens
  const Span *spans;
  int64_t texts;
  float *const *cache;  // NULL, or the keys and the values of each layer
  const int64_t *blocks;
  int64_t most_blocks, threads;
} Pass;

static float *address(const Pass *p, Operand each) { return each.place < 0 ? NULL : p->arena + each.place * p->room + each.first; }

static int copy_rows(const float *from, int64_t count, const int64_t *rows, int64_t wanted, int64_t width, float *out) {
  for (int64_t i = 0; i < wanted; i++) {
    if (rows[i] < 0 || rows[i] >= count) return OUT_OF_RANGE;
    memcpy(out + i * width, from + rows[i] * width, width * sizeof(float));
  }
  return 0;
}

static int add(const float *x, const float *other, int64_t count, float *out) {
  const int64_t whole = count / LANES * LANES;
  for (int64_t i = 0; i < whole; i += LANES) *(Floats *)(out + i) = *(const Floats *)(x + i) + *(const Floats *)(other + i);
  for (int64_t i = whole; i < count; i++) out[i] = x[i] + other[i];
  return 0;
}

static int run(const Pass *p, const Instruction *in) {
  const int64_t rows = in->picked ? p->picked : p->tokens, width = in->out.width, *numbers = in->numbers;
  const float *x = address(p, in->x), *second = address(p, in->second);
  float *out = address(p, in->out);
  switch (in->kind) {
    case LOOK_UP: return copy_rows(in->weights[0], numbers[0], p->indices[numbers[1]], rows, width, out);
    case TAKE: return copy_rows(x, p->tokens, p->indices[3], rows, width, out);
    case ADD: return add(x, second, rows * width, out);
    case LAYER_NORM: return safeserve_layer_norm(x, second, in->weights[0], out, rows, width, in->epsilon, p->threads);
    case RMS_NORM: return safeserve_rms_norm(x, in->weights[0], out, rows * width / numbers[0], numbers[0], in->epsilon);
    case LINEAR:
      return safeserve_linear(x, second, in->weights[0], in->weights[1], in->weights[2], out, rows, width, in->x.width,
                              numbers[0], numbers[1], p->threads);
  }
  const Attention *options = in->weights[0];
  Cache cache = {.blocks = p->blocks, .most_blocks = p->most_blocks};
  if (p->cache) cache.keys = p->cache[2 * numbers[0]], cache.values = p->cache[2 * numbers[0] + 1];
  return safeserve_attention(options, x, second, address(p, in->third), p->spans, p->cache ? &cache : NULL, out, in->x.stride,
                             in->second.stride, p->texts, 0, options->heads, p->threads);
}

// Runs the instructions from `from` up to `to`. It returns 0, NO_MEMORY or OUT_OF_RANGE.
int safeserve_replay(const Pass *p, const Instruction *instructions, int64_t from, int64_t to) {
  int failed = 0;
  while (from < to && !failed) failed = run(p, instructions + from++);
  return failed;
}
