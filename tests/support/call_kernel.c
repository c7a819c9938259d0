// Calls the kernels for a test that cannot load them, as when they are built for another kind of CPU.
//
// Each call on standard input is 12 integers and then 4 arrays, each after its size in bytes. The first integer names
// the kernel, and the second is the size of the output, which goes to standard output.
#include <stdio.h>

#include "kernel.h"

static void *next_array(void) {
  int64_t bytes;
  if (fread(&bytes, sizeof bytes, 1, stdin) != 1) abort();
  void *array = bytes ? malloc(bytes) : NULL;
  if (bytes && fread(array, bytes, 1, stdin) != 1) abort();
  return array;
}

int main(void) {
  for (int64_t n[12]; fread(n, sizeof n, 1, stdin) == 1;) {
    void *a = next_array(), *b = next_array(), *c = next_array(), *d = next_array(), *out = malloc(n[1]);
    if (n[0] == 0 && safeserve_linear(a, b, c, d, out, n[2], n[3], n[4], n[5], n[6], 2)) abort();
    if (n[0] == 1 && safeserve_attention(a, b, c, out, n[2], n[3], n[4], n[5], 2)) abort();
    if (n[0] == 2 && safeserve_add_and_norm(a, b, c, out, n[2], n[3], 1e-5, 2)) abort();
    if (n[0] == 3 && safeserve_rms_norm(a, b, out, n[2], n[3], 1e-5)) abort();
    if (n[0] == 4 && safeserve_gate(memcpy(out, a, n[1]), b, n[1] / 4, 1, 0.5)) abort();
    if (n[0] == 5) {  // One sequence, with 4 heads and 2 key heads. The arrays hold their parts one after another.
      const int64_t count = n[2], size = n[3], slots = n[4];
      float *query = a, *key = query + 4 * count * size, *keys = b;
      if (safeserve_cached_attention(query, key, key + 2 * count * size, keys, keys + 2 * slots * size, c, d, (int64_t *)d + 3,
                                     out, 1, slots / 16, 4, 2, size, 2))
        abort();
    }
    fwrite(out, n[1], 1, stdout);
  }
}
