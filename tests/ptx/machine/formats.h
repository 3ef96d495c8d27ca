// PTX's types. Each decodes a register's bits to a C++ number, and encodes one, rounding to nearest even.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using std::bit_cast;

template <class T> struct Int {
  using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;
  using Number = T;
  static T decode(Bits bits) { return T(bits); }
  static Bits encode(T value) { return Bits(value); }
};
using U8 = Int<u8>;
using U16 = Int<u16>;
using U32 = Int<u32>;
using U64 = Int<u64>;
using S8 = Int<int8_t>;
using S16 = Int<int16_t>;
using S32 = Int<int32_t>;
using S64 = Int<int64_t>;

struct Narrow {
  using Bits = u32;
};

struct Pred : Narrow {
  static u32 decode(u32 bits) { return bits & 1; }
  static u32 encode(u32 value) { return value & 1; }
};

struct F64 {
  using Bits = u64;
  static double decode(u64 bits) { return bit_cast<double>(bits); }
  static u64 encode(double value) { return bit_cast<u64>(value); }
};

struct F32 : Narrow {
  static float decode(u32 bits) { return bit_cast<float>(bits); }
  static u32 encode(float value) { return bit_cast<u32>(value); }
};

// .ftz.f32: a subnormal becomes a zero of the same sign.
struct FlushedF32 : Narrow {
  static u32 flush(u32 bits) { return bits & 0x7F800000 ? bits : bits & 0x80000000; }
  static float decode(u32 bits) { return F32::decode(flush(bits)); }
  static u32 encode(float value) { return flush(F32::encode(value)); }
};

struct F16 : Narrow {
  static constexpr int bytes = 2;
  static float decode(u32 bits) { return bit_cast<_Float16>(u16(bits)); }
  static u32 encode(float value) { return bit_cast<u16>(_Float16(value)); }
};

struct BF16 : Narrow {
  static constexpr int bytes = 2;
  static float decode(u32 bits) { return F32::decode(bits << 16); }
  static u32 encode(float value) {
    u32 bits = F32::encode(value), odd = bits >> 16 & 1;
    return value == value ? (bits + 0x7FFF + odd) >> 16 : 0x7FFF;
  }
};

// Its seven low bits, laid over a float16's exponent and mantissa, are worth 2^-8 of the value. It saturates.
struct E4M3 : Narrow {
  static constexpr int bytes = 1;
  static float decode(u32 bits) {
    return (bits & 127) == 127 ? NAN : 256 * F16::decode((bits & 128) << 8 | (bits & 127) << 7);
  }
  static u32 encode(float value) {
    if (value != value) return 127;
    float size = std::min(std::abs(value), 448.0f);
    float step = std::ldexp(1.0f, std::max(std::ilogb(size), -6) - 3);
    return std::signbit(value) << 7 | F16::encode(std::rint(size / step) * step / 256) >> 7;
  }
};

// Two 16-bit numbers in a register, such as .bf16x2.
template <class T> struct Twice : Narrow {
  using Half = T;
};

template <class T> struct UpperHalf : Narrow {
  static float decode(u32 bits) { return T::decode(bits >> 16); }
};
