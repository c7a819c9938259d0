// AMX's tile operations in plain C, for a CPU that has none. It goes before the kernels' own sources.
//
// With REAL_TILES, only Linux's permission is pretended, so the first real instruction faults on such a CPU.
#define _GNU_SOURCE
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define syscall(number, ...) ((number) == SYS_arch_prctl ? 0 : (syscall)(number, __VA_ARGS__))

#ifndef REAL_TILES
// As Intel's manual lays it out. Like the CPU, these refuse a tile that has not been given a shape.
static _Thread_local struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
} shapes_in_use;
static _Thread_local uint8_t tiles[8][16][64];

static inline int rows_of(int tile) {
  if (shapes_in_use.palette != 1 || shapes_in_use.bytes[tile] != 64 || shapes_in_use.rows[tile] != 16) abort();
  return 16;
}

static inline void add_dots(int sums, int a, int b, int is_signed) {
  if (sums == a || sums == b || a == b) abort();
  for (int row = 0; row < rows_of(sums); row++)
    for (int column = 0; column < rows_of(a); column++) {
      int32_t sum;
      memcpy(&sum, &tiles[sums][row][4 * column], 4);
      for (int i = 0; i < 4 * rows_of(b); i++)
        sum += (is_signed ? (int8_t)tiles[a][row][i] : tiles[a][row][i]) * (int8_t)tiles[b][i / 4][4 * column + i % 4];
      memcpy(&tiles[sums][row][4 * column], &sum, 4);
    }
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbusd
#define EACH_ROW(tile) for (int each = 0; each < rows_of(tile); each++)
#define _tile_loadconfig(from) memcpy(&shapes_in_use, from, 64)
#define _tile_release() memset(&shapes_in_use, 0, 64)
#define _tile_zero(tile) memset(tiles[tile], 0, rows_of(tile) * 64)
#define _tile_loadd(tile, from, stride) EACH_ROW(tile) memcpy(tiles[tile][each], (const char *)(from) + each * (stride), 64)
#define _tile_stored(tile, to, stride) EACH_ROW(tile) memcpy((char *)(to) + each * (stride), tiles[tile][each], 64)
#define _tile_dpbssd(sums, a, b) add_dots(sums, a, b, 1)
#define _tile_dpbusd(sums, a, b) add_dots(sums, a, b, 0)
#endif
