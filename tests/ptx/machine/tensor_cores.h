// mma, wgmma, and the instructions that load their fragments.
// A fragment register holds one tile of 8 rows by 16 bytes, or by 8 sums in two registers, four lanes to a row.
#pragma once
#include "transfers.h"

inline void transpose(Row& tile) {
  u16 from[8][8], to[8][8];
  memcpy(from, &tile, sizeof from);
  for (int row = 0; row < 8; row++) {
    for (int column = 0; column < 8; column++) to[row][column] = from[column][row];
  }
  memcpy(&tile, to, sizeof to);
}

template <int count, bool transposed> void load_tiles(Warp& warp) {
  Row tiles[count];
  EACH_LANE if (lane < 8 * count) {
    shared.load<16>(warp, address<SHARED>(warp, count, lane), &tiles[lane / 8].lanes[lane % 8 * 4]);
  }
  for (int place = 0; place < count; place++) {
    if (transposed) transpose(tiles[place]);
    *warp.operand(place) = tiles[place];
  }
}

template <int count, bool transposed> void store_tiles(Warp& warp) {
  for (int place = 0; place < count; place++) {
    Row tile = *warp.operand(1 + place);
    if (transposed) transpose(tile);
    for (int row = 0; row < 8; row++) {
      shared.store<16>(warp, address<SHARED>(warp, 0, 8 * place + row), &tile.lanes[4 * row]);
    }
  }
}

// A warp's share of a product: 16 rows of A, 32 bytes deep, against 8 columns of B at a time.
template <class T> struct Product {
  static constexpr int RUN = 16 / T::bytes, DEPTH = 2 * RUN;  // elements in 16 bytes
  using Element = std::conditional_t<T::bytes == 2, u16, u8>;
  using Tile = Element[8][RUN];
  using Eight = float __attribute__((vector_size(32)));
  float a[16][DEPTH];
  Eight b[DEPTH];

  // A's tiles go down, then across.
  void set_a(int place, const void* bytes) {
    Tile tile;
    memcpy(tile, bytes, sizeof tile);
    for (int row = 0; row < 8; row++) {
      for (int k = 0; k < RUN; k++) a[place % 2 * 8 + row][place / 2 * RUN + k] = T::decode(tile[row][k]);
    }
  }

  // A row of B's tile is a column of B.
  void set_b(int place, const void* bytes) {
    Tile tile;
    memcpy(tile, bytes, sizeof tile);
    for (int k = 0; k < RUN; k++) {
      for (int column = 0; column < 8; column++) b[place * RUN + k][column] = T::decode(tile[column][k]);
    }
  }

  // Four registers from operand `to` become the product plus the four from operand `from`, if `adds`.
  void finish(Warp& warp, int to, int from, bool adds) const {
    for (int half = 0; half < 2; half++) {
      Eight sums[8] = {};
      for (int k = 0; k < DEPTH; k++) {
#pragma GCC unroll 8
        for (int row = 0; row < 8; row++) sums[row] += a[8 * half + row][k] * b[k];
      }
      float pairs[32][2];
      memcpy(pairs, sums, sizeof pairs);
      for (int odd = 0; odd < 2; odd++) {
        Row result = adds ? *warp.operand(from + 2 * half + odd) : Row{};
        EACH_LANE result.lanes[lane] = F32::encode(F32::decode(result.lanes[lane]) + pairs[lane][odd]);
        *warp.operand(to + 2 * half + odd) = result;
      }
    }
  }
};

template <class T> void mma(Warp& warp) {
  Product<T> product;
  for (int place = 0; place < 4; place++) product.set_a(place, warp.operand(4 + place));
  for (int place = 0; place < 2; place++) product.set_b(place, warp.operand(8 + place));
  product.finish(warp, 0, 10, true);
}

// A wgmma operand in shared memory, as its descriptor lays it out.
struct SharedMatrix {
  u32 start, leading, stride, row_bytes;
  bool transposed;  // MN-major

  SharedMatrix(u64 descriptor, bool transposed) : transposed(transposed) {
    auto field = [&](int first_bit) { return u32(descriptor >> first_bit & 0x3FFF) << 4; };
    start = field(0), leading = field(16), stride = field(32);
    row_bytes = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
    if (descriptor >> 49 & 7) throw Fault{"a matrix descriptor with a base offset is not implemented"};
  }

  // Rows 8 * `down` onwards of M or N, and the first or second 16 bytes of K.
  Row tile(const Warp& warp, u32 down, u32 across) const {
    u32 runs = row_bytes / 16, first = start;
    if (runs == 1) first += down * stride + across * leading;
    else if (transposed) first += down / runs * leading + down % runs * 16 + across * stride;
    else first += down * stride + across * 16;
    Row result;
    for (u32 row = 0; row < 8; row++) {
      u32 at = first + row * row_bytes;
      shared.load<16>(warp, at ^ (at >> 7 & (runs - 1)) << 4, &result.lanes[4 * row]);
    }
    if (transposed) transpose(result);
    return result;
  }
};

// The operands: sums, A, B, whether to add, the signs of A and B, and for 16 bits whether A and B are transposed.
template <class T, bool a_is_shared> void wgmma(Warp& warp) {
  constexpr bool transposes = T::bytes == 2;
  int count = warp.now->operands.size();
  int b = count - 4 - transposes * (1 + a_is_shared), a = b - (a_is_shared ? 1 : 4);
  if (warp.at(b + 2, 0) != 1 || warp.at(b + 3, 0) != 1) throw Fault{"a negated wgmma operand is not implemented"};
  Product<T> product;
  for (int place = 0; place < 4; place++) {
    Row tile;
    if (a_is_shared) {
      SharedMatrix matrix(read<u64>(warp.operand(a), 0), transposes && warp.at(b + 4, 0));
      tile = matrix.tile(warp, warp.index % 4 * 2 + place % 2, place / 2);
    } else {
      tile = *warp.operand(a + place);
    }
    product.set_a(place, &tile);
  }
  SharedMatrix matrix(read<u64>(warp.operand(b), 0), transposes && warp.at(count - 1, 0));
  for (int sums = 0; sums < a; sums += 4) {
    for (int place = 0; place < 2; place++) {
      Row tile = matrix.tile(warp, sums / 4, place);
      product.set_b(place, &tile);
    }
    product.finish(warp, sums, sums, warp.at(b + 1, 0) & 1);
  }
}

template <class T> void define_products(const string& t) {
  string depth = "k" + std::to_string(Product<T>::DEPTH), types = ".f32." + t + "." + t;
  define("mma.m16n8" + depth + ".row.col" + types + ".f32", 14, mma<T>, TOGETHER);
  for (int columns = 8; columns <= 256; columns += 8) {
    string name = "wgmma.mma_async.m64n" + std::to_string(columns) + depth + types;
    define(name, columns / 2 + (T::bytes == 2 ? 7 : 5), wgmma<T, true>, TOGETHER);
    define(name, columns / 2 + (T::bytes == 2 ? 9 : 8), wgmma<T, false>, TOGETHER);
  }
}

template <int count> void define_tile_transfers() {
  string shape = ".m8n8.x" + std::to_string(count);
  define("ldmatrix" + shape + ".shared.b16", count + 1, load_tiles<count, false>, TOGETHER);
  define("stmatrix" + shape + ".shared.b16", count + 1, store_tiles<count, false>, TOGETHER);
  define("ldmatrix" + shape + ".trans.shared.b16", count + 1, load_tiles<count, true>, TOGETHER);
  define("stmatrix" + shape + ".trans.shared.b16", count + 1, store_tiles<count, true>, TOGETHER);
}

inline void define_tensor_cores() {
  define_products<F16>("f16");
  define_products<BF16>("bf16");
  define_products<E4M3>("e4m3");
  define_tile_transfers<1>();
  define_tile_transfers<2>();
  define_tile_transfers<4>();
}
