// Calls the kernels for a test that cannot load them, as when they are built for another kind of CPU.
//
// Each call on standard input is 16 integers and then 10 arrays, each after its size in bytes. The first integer names
// the kernel, and the second is the size of the output, which goes to standard output. With an argument, the
// linear layers use the variant, or else it exits with 77.
#include <stdio.h>

#include "kernel.h"

static void *next_array(void) {
  int64_t bytes;
  if (fread(&bytes, sizeof bytes, 1, stdin) != 1) abort();
  void *array = bytes ? malloc(bytes) : NULL;
  if (bytes && fread(array, bytes, 1, stdin) != 1) abort();
  return array;
}

int main(int count, char **arguments) {
  if (count > 1 && !safeserve_use_variant(2 + 4)) return 77;
  for (int64_t n[16]; fread(n, sizeof n, 1, stdin) == 1;) {
    void *a[10], *out = malloc(n[1]);
    for (int i = 0; i < 10; i++) a[i] = next_array();
    if (n[0] == 0 && safeserve_linear(a[0], a[1], a[2], a[3], a[4], out, n[2], n[3], n[4], n[5], n[6], 2)) abort();
    if (n[0] == 1) {  // The cache has 128 slots for keys and then as many for values, in one text's 8 blocks.
      const Attention options = {a[0], a[1], a[2], a[3], n[2], n[3], n[4], n[5], n[6], n[7], n[8]};
      const Cache cache = {a[8], (float *)a[8] + 128 * n[3] * n[4], a[9], 8};
      if (safeserve_attention(&options, a[4], a[5], a[6], a[7], a[8] ? &cache : NULL, out, n[2] * n[4], n[3] * n[4], n[9], 0, n[2], 2))
        abort();
    }
    if (n[0] == 2 && safeserve_layer_norm(a[0], a[1], a[2], out, n[2], n[3], 1e-5, 2)) abort();
    if (n[0] == 3 && safeserve_rms_norm(a[0], a[1], out, n[2], n[3], 1e-5)) abort();
    fwrite(out, n[1], 1, stdout);
  }
}
