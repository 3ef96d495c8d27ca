// Instructions that move data: to and from memory, and between the lanes of a warp.
#pragma once
#include "arithmetic.h"
#include "memory.h"

enum Space { GLOBAL, SHARED, LOCAL, PARAM };

template <Space space> u64 address(const Warp& warp, int place, int lane, int which = 0) {
  if (space == GLOBAL) return read<u64>(warp.operand(place), lane) + warp.now->offsets[which];
  return u32(warp.at(place, lane) + warp.now->offsets[which]);
}

inline u8* in_local(const Warp& warp, int lane, u64 at, u32 size) {
  if (at + size > LOCAL_BYTES) throw Fault{"access out of bounds in local memory"};
  return &local[(warp.index * 32 + lane) * LOCAL_BYTES + at];
}

// Lanes that read neighbouring addresses are checked as one.
template <int size> void gather_global(const Warp& warp, int place, u8* into) {
  u64 at[32];
  EACH_LANE at[lane] = address<GLOBAL>(warp, place, lane);
  Lanes follows = 0;
  EACH_LANE follows |= u32(at[lane] == at[lane ? lane - 1 : 0] + size) << lane;
  follows &= warp.active & warp.active << 1;
  for (Lanes firsts = warp.active & ~follows; firsts; firsts &= firsts - 1) {
    int first = std::countr_zero(firsts), count = 1 + std::countr_one(u64(follows) >> (first + 1));
    const u8* from = global.reach(warp, at[first], count * size, size, READ);
    if (count == 1) memcpy(into + first * size, from, size);
    else memcpy(into + first * size, from, count * size);
  }
}

template <Space space, class T, int count> void load(Warp& warp) {
  T values[32][count] = {};
  constexpr int size = sizeof values[0];
  if constexpr (space == GLOBAL) {
    gather_global<size>(warp, count, (u8*)values);
  } else {
    EACH_ACTIVE_LANE {
      u64 at = address<space>(warp, count, lane);
      if (space == SHARED) shared.load<size>(warp, at, values[lane]);
      else memcpy(values[lane], space == LOCAL ? in_local(warp, lane, at, size) : parameters + at, size);
    }
  }
  Row rows[count][2];
  EACH_LANE {
#pragma GCC unroll 4
    for (int place = 0; place < count; place++) write<u64>(rows[place], lane, values[lane][place]);
  }
  for (int place = 0; place < count; place++) {
    warp.set(warp.operand(place), rows[place][0]);
    if (warp.now->wide) warp.set(warp.operand(place) + 1, rows[place][1]);
  }
}

template <Space space, class T, int count> void store(Warp& warp) {
  EACH_ACTIVE_LANE {
    T values[count];
    for (int place = 0; place < count; place++) values[place] = read<T>(warp.operand(1 + place), lane);
    u64 at = address<space>(warp, 0, lane);
    constexpr int size = sizeof values;
    if (space == GLOBAL) memcpy(global.reach(warp, at, size, size, WRITE, values), values, size);
    if (space == SHARED) shared.store<size>(warp, at, values);
    if (space == LOCAL) memcpy(in_local(warp, lane, at, size), values, size);
  }
}

template <Space space, class T> void define_space(const string& name, const string& t) {
  define("ld." + name + "." + t, 2, load<space, T, 1>);
  define("st." + name + "." + t, 2, store<space, T, 1>);
  if constexpr (space != LOCAL && std::is_unsigned_v<T>) {
    define("ld." + name + ".v2." + t, 3, load<space, T, 2>);
    define("st." + name + ".v2." + t, 3, store<space, T, 2>);
    if constexpr (sizeof(T) < 8) {
      define("ld." + name + ".v4." + t, 5, load<space, T, 4>);
      define("st." + name + ".v4." + t, 5, store<space, T, 4>);
    }
  }
}

template <class T> void define_access(std::initializer_list<string> types) {
  for (const string& t : types) {
    define("ld.param." + t, 2, load<PARAM, T, 1>);
    define_space<GLOBAL, T>("global", t);
    define_space<SHARED, T>("shared", t);
    define_space<LOCAL, T>("local", t);
  }
}

template <class T, class F> void define_atomic(const string& name, F) {
  define("atom.global." + name, 3, [](Warp& warp) {
    EACH_ACTIVE_LANE {
      u32& cell = *(u32*)global.reach(warp, address<GLOBAL>(warp, 1, lane), 4, 4, ATOMIC);
      warp.at(0, lane) = std::exchange(cell, compute<F, T, T, T>(cell, warp.at(2, lane)));
    }
  });
}

inline void store_copy(Warp& warp, const Copy& copy) {
  if (copy.size == 16) shared.store<16>(warp, copy.to, copy.data);
  else if (copy.size == 8) shared.store<8>(warp, copy.to, copy.data);
  else shared.store<4>(warp, copy.to, copy.data);
}

// A copy lands as late as it may, at its wait. Until then its place holds NaN.
inline void start_copy(Warp& warp) {
  EACH_ACTIVE_LANE {
    Copy copy{u32(address<SHARED>(warp, 0, lane)), warp.at(2, lane)};
    memset(copy.data, 255, 16);
    store_copy(warp, copy);
    memset(copy.data, 0, 16);
    if (u32 taken = warp.at(3, lane)) {
      memcpy(copy.data, global.reach(warp, address<GLOBAL>(warp, 1, lane, 1), copy.size, copy.size, READ), taken);
    }
    warp.uncommitted.push_back(copy);
  }
}

inline void await_copies(Warp& warp) {
  for (; warp.copy_groups.size() > warp.at(0, 0); warp.copy_groups.pop_front()) {
    for (const Copy& copy : warp.copy_groups.front()) store_copy(warp, copy);
  }
}

// F gives the lane to read, from this lane, operand b, the bits that name its segment, and the limiting lane.
template <class F> void define_shuffle(const string& mode, F) {
  auto run = [](Warp& warp) {
    using Vector = u32 __attribute__((vector_size(sizeof(Row))));
    Row sources;
    const u32 *b = warp.operand(2)->lanes, *c = warp.operand(3)->lanes;
    EACH_LANE {
      int segment = c[lane] >> 8 & 31, limit = (lane & segment) | (c[lane] & 31 & ~segment);
      sources.lanes[lane] = F{}(lane, b[lane] & 31, segment, limit);
    }
    *warp.operand(0) = bit_cast<Row>(__builtin_shuffle(bit_cast<Vector>(*warp.operand(1)), bit_cast<Vector>(sources)));
  };
  define("shfl." + mode + ".b32", 5, run, TOGETHER);
}

template <class T, class F> void define_reduction(const string& name, F) {
  auto run = [](Warp& warp) {
    Row result;
    EACH_LANE {
      Lanes members = warp.at(2, lane);
      if (lane && members == warp.at(2, lane - 1)) {
        result.lanes[lane] = result.lanes[lane - 1];
        continue;
      }
      u32 total = warp.at(1, std::countr_zero(members));
      while (members &= members - 1) total = compute<F, T, T, T>(total, warp.at(1, std::countr_zero(members)));
      result.lanes[lane] = total;
    }
    *warp.operand(0) = result;
  };
  define("redux." + name, 3, run, TOGETHER);
}

inline void ballot(Warp& warp) {
  Lanes votes = 0;
  EACH_LANE votes |= (warp.at(1, lane) & 1) << lane;
  EACH_LANE warp.at(0, lane) = votes & warp.at(2, lane);
}

inline void define_transfers() {
  define_access<u8>({"b8", "u8"});
  define_access<u16>({"b16", "u16"});
  define_access<u32>({"b32", "u32", "f32"});
  define_access<u64>({"b64", "u64", "s64", "f64"});
  define_access<int8_t>({"s8"});
  define_access<int16_t>({"s16"});
  define_access<int32_t>({"s32"});

  define_atomic<U32>("add.u32", std::plus{});
  define_atomic<S32>("add.s32", std::plus{});
  define_atomic<FlushedF32>("add.f32", std::plus{});
  define_atomic<U32>("exch.b32", [](u32, u32 value) { return value; });
  define_atomic<U32>("min.u32", lesser);
  define_atomic<S32>("min.s32", lesser);
  define_atomic<U32>("max.u32", greater);
  define_atomic<S32>("max.s32", greater);

  define("cp.async.shared.global", 4, start_copy);
  define("cp.async.wait_group", 1, await_copies);
  define("cp.async.commit_group", 0, [](Warp& warp) {
    warp.copy_groups.push_back(std::exchange(warp.uncommitted, {}));
  });

  define_shuffle("up", [](int lane, int b, int, int limit) { return lane - b >= limit ? lane - b : lane; });
  define_shuffle("down", [](int lane, int b, int, int limit) { return lane + b <= limit ? lane + b : lane; });
  define_shuffle("bfly", [](int lane, int b, int, int limit) { return (lane ^ b) <= limit ? lane ^ b : lane; });
  define_shuffle("idx", [](int lane, int b, int segment, int limit) {
    int source = (lane & segment) | (b & ~segment);
    return source <= limit ? source : lane;
  });
  define_reduction<S32>("add.s32", std::plus{});
  define_reduction<S32>("min.s32", lesser);
  define_reduction<U32>("min.u32", lesser);
  define_reduction<S32>("max.s32", greater);
  define_reduction<U32>("max.u32", greater);
  define_reduction<U32>("and.b32", std::bit_and{});
  define_reduction<U32>("or.b32", std::bit_or{});
  define_reduction<U32>("xor.b32", std::bit_xor{});
  define("vote.ballot.b32", 3, ballot, TOGETHER);
}
