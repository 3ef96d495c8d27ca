// A warp's state, and the table of instructions that act on it.
#pragma once
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "formats.h"

#define EACH_LANE for (int lane = 0; lane < 32; lane++)
#define EACH_ACTIVE_LANE EACH_LANE if (warp.active >> lane & 1)

using std::string;
using Lanes = u32;  // a bit for each
constexpr Lanes ALL_LANES = ~0u;

struct Fault {
  string what;
  int line = 0;  // of the PTX; 0 for the instruction being run
};

// One register of every lane. A 64-bit register takes two rows, the low halves first.
struct alignas(128) Row {
  u32 lanes[32];
};

template <class Bits> inline Bits read(const Row* row, int lane) {
  if constexpr (sizeof(Bits) == 8) return row[0].lanes[lane] | u64(row[1].lanes[lane]) << 32;
  return row->lanes[lane];
}

template <class Bits> inline void write(Row* row, int lane, Bits bits) {
  row[0].lanes[lane] = u32(bits);
  if constexpr (sizeof(Bits) == 8) row[1].lanes[lane] = bits >> 32;
}

struct Warp;
using Handler = void (*)(Warp&);
enum Flow : int { ALONE, TOGETHER, BARRIER, BRANCH, EXIT };  // TOGETHER and BARRIER need the whole warp

struct Instruction {
  Handler run;
  Flow flow;
  std::vector<int> operands;  // rows
  int guard, negated;         // a predicate's row, or -1
  int target;                 // of a branch
  int64_t offsets[2];         // of its addresses
  int wide;                   // whether its first operand is a 64-bit register
  int line;
};

struct Copy {  // a cp.async that has not landed
  u32 to, size;
  u8 data[16];
};

struct Warp {
  int index;
  Row* registers;
  std::map<int, Lanes> paths;  // the lanes that are about to run each instruction
  Lanes live, active;
  const Instruction* now;
  bool waited = false;  // for the kernel before this one
  Lanes carries = 0;
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> copy_groups;

  Row* operand(int place) const { return registers + now->operands[place]; }
  u32& at(int place, int lane) const { return operand(place)->lanes[lane]; }

  void set(Row* to, const Row& from) const {
    if (active == ALL_LANES) [[likely]] *to = from;
    else blend(*to, from, active);
  }

  [[gnu::noinline]] static void blend(Row& __restrict to, const Row& from, Lanes lanes) {
    EACH_LANE to.lanes[lane] ^= (to.lanes[lane] ^ from.lanes[lane]) & -(lanes >> lane & 1);
  }
};

// By exact spelling and number of operands, so that an unknown modifier is never passed over.
inline std::map<std::pair<string, int>, std::pair<Handler, Flow>> instruction_set;

[[gnu::noinline]] inline void define(const string& name, int operands, Handler run, Flow flow = ALONE) {
  instruction_set[{name, operands}] = {run, flow};
}

template <class F, class To, class... From> inline typename To::Bits compute(typename From::Bits... bits) {
  if constexpr (requires { typename To::Half; }) {
    u32 low = compute<F, typename To::Half, typename From::Half...>(bits...);
    return low | compute<F, typename To::Half, typename From::Half...>(bits >> 16 ...) << 16;
  } else {
    return To::encode(F{}(From::decode(bits)...));
  }
}

template <class F, class To, class... From>
inline void each_lane(Warp& warp, Row* to, std::conditional_t<true, const Row*, From>... from) {
  Row result[sizeof(typename To::Bits) / 4];
  EACH_LANE write(result, lane, compute<F, To, From...>(read<typename From::Bits>(from, lane)...));
  for (Row& row : result) warp.set(to++, row);
}

template <class F, class To, class... From> void run_formula(Warp& warp) {
  [&]<size_t... place>(std::index_sequence<place...>) {
    each_lane<F, To, From...>(warp, warp.operand(0), warp.operand(place + 1)...);
  }(std::index_sequence_for<From...>{});
}

// An instruction whose first operand is a function of the others, lane by lane.
template <class To, class... From, class F> void formula(const string& name, F) {
  define(name, 1 + sizeof...(From), run_formula<F, To, From...>);
}
