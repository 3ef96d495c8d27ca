// Control flow, and what Python calls: assembling a kernel and launching it.
#include "tensor_cores.h"

using Code = std::vector<Instruction>;
enum Special { TID, LANEID, WARPID, CTAID, NCTAID = CTAID + 3 };  // the first rows, as in registers.py

static void define_control() {
  Handler nothing = [](Warp&) {};
  define("bra", 0, nothing, BRANCH);
  define("ret", 0, nothing, EXIT);
  define("bar", 1, nothing, BARRIER);
  define("barrier", 1, nothing, BARRIER);
  define("bar.warp", 1, nothing, TOGETHER);
  define("trap", 0, [](Warp&) { throw Fault{"trap"}; });
  define("griddepcontrol.wait", 0, [](Warp& warp) { warp.waited = global.someone_waited = true; });
  define("griddepcontrol.launch_dependents", 0, [](Warp& warp) { global.triggered_early |= !warp.waited; });
  // Here wgmma is done when it is issued, and there are no caches.
  for (auto name : {"wgmma.fence", "wgmma.commit_group", "fence.proxy.async", "fence.proxy.async.shared", "fence"}) {
    define(name, 0, nothing);
  }
  define("wgmma.wait_group", 1, nothing);
  define("createpolicy.fractional.b64", 1, nothing);
  define("prefetch.global.L2", 1, nothing);
}

static bool needs_whole_warp(const Instruction& instruction) {
  return instruction.flow == TOGETHER || instruction.flow == BARRIER;
}

static Lanes guarded(const Warp& warp, Lanes lanes) {
  if (warp.now->guard < 0) return lanes;
  Lanes holds = 0;
  EACH_LANE holds |= (warp.registers[warp.now->guard].lanes[lane] & 1) << lane;
  return lanes & (warp.now->negated ? ~holds : holds);
}

// Runs a warp to its next barrier and returns that, or to its end and returns null.
// Lanes that have branched apart take turns, those furthest behind first, and join where they meet.
static const Instruction* run_to_barrier(Warp& warp, const Code& code) {
  auto can_go = [&](auto path) { return path.second == warp.live || !needs_whole_warp(code[path.first]); };
  while (warp.live) {
    auto path = std::ranges::find_if(warp.paths, can_go);
    if (path == warp.paths.end()) throw Fault{"only some lanes reach an instruction that needs the whole warp"};
    auto [next, lanes] = std::pair<int, Lanes>(*path);
    path = warp.paths.erase(path);
    int meeting = path == warp.paths.end() ? -1 : path->first;
    Flow flow;
    do {
      warp.now = &code[next++];
      warp.active = guarded(warp, lanes);
      flow = warp.active ? warp.now->flow : ALONE;
      if ((flow == TOGETHER || flow == BARRIER) && warp.active != ALL_LANES) {
        throw Fault{"only some lanes run an instruction that needs the whole warp"};
      }
      if (warp.active) warp.now->run(warp);
    } while (flow <= TOGETHER && next != meeting && can_go(std::pair(next, lanes)));
    if (flow == BRANCH) warp.paths[warp.now->target] |= warp.active;
    if (flow == EXIT) warp.live &= ~warp.active;
    if (flow == BRANCH || flow == EXIT) lanes &= ~warp.active;
    if (lanes) warp.paths[next] |= lanes;
    if (flow == BARRIER) return warp.now;
  }
  return nullptr;
}

static void run_program(std::vector<Warp>& warps, const Code& code) {
  for (const Instruction* barrier = &code[0]; barrier; shared.barrier()) {
    barrier = nullptr;
    for (Warp& warp : warps) {
      try {
        const Instruction* reached = run_to_barrier(warp, code);
        if (barrier && reached && reached != barrier) throw Fault{"warps wait at different barriers"};
        if (reached) barrier = reached;
      } catch (Fault& fault) {
        throw Fault{fault.what, warp.now->line};
      }
    }
  }
}

static void fill(Row* row, u32 value) { std::fill_n(row->lanes, 32, value); }

struct Launch {  // as in kernel.py
  const Code* code;
  u32 grid[3], warps, shared_bytes, dependent, rows, constant_count, argument_count;
  const u64 (*constants)[2];  // a row, and what it holds
  const u8* parameters;
  const Argument* arguments;
};

static void run_grid(const Launch& launch) {
  static std::vector<Row> registers;
  registers.resize(std::max<size_t>(registers.size(), launch.warps * launch.rows));
  parameters = launch.parameters;
  local.resize(launch.warps * 32 * LOCAL_BYTES);
  std::vector<Warp> warps(launch.warps);
  for (u32 index = 0; index < launch.warps; index++) {
    Row* rows = warps[index].registers = &registers[index * launch.rows];
    warps[index].index = index;
    EACH_LANE rows[TID].lanes[lane] = 32 * index + lane, rows[LANEID].lanes[lane] = lane;
    fill(rows + WARPID, index);
    for (int axis = 0; axis < 3; axis++) fill(rows + NCTAID + axis, launch.grid[axis]);
    for (u32 constant = 0; constant < launch.constant_count; constant++) {
      auto [row, value] = launch.constants[constant];
      fill(rows + row, value), fill(rows + row + 1, value >> 32);
    }
  }
  global.begin_launch({launch.arguments, launch.arguments + launch.argument_count}, launch.dependent);
  auto [width, height, depth] = launch.grid;
  for (u64 program = 0; program < u64(width) * height * depth; program++) {
    global.begin_program();
    shared.begin_program(launch.shared_bytes);
    for (Warp& warp : warps) {
      warp.paths = {{0, warp.live = ALL_LANES}};
      warp.waited = false;
      warp.uncommitted.clear(), warp.copy_groups.clear();
      fill(warp.registers + CTAID, program % width);
      fill(warp.registers + CTAID + 1, program / width % height);
      fill(warp.registers + CTAID + 2, program / width / height);
    }
    run_program(warps, *launch.code);
  }
  global.end_launch();
}

extern "C" {

Code* new_code() {
  if (instruction_set.empty()) define_arithmetic(), define_transfers(), define_tensor_cores(), define_control();
  return new Code;
}

// `fields` are those of Instruction from `guard` on, then the operands. False for an unknown instruction.
bool append(Code* code, const char* name, const int64_t* fields, int operands) {
  auto found = instruction_set.find({name, operands});
  if (found == instruction_set.end()) return false;
  auto [run, flow] = found->second;
  auto field = [&](int place) { return int(fields[place]); };
  std::vector<int> rows(fields + 7, fields + 7 + operands);
  code->push_back({run, flow, rows, field(0), field(1), field(2), {fields[3], fields[4]}, field(5), field(6)});
  return true;
}

// Null, or a fault, with its PTX line in `line`.
const char* launch(const Launch* launch, int* line) {
  static Fault last;
  try {
    run_grid(*launch);
    return nullptr;
  } catch (Fault& fault) {
    last = fault;
    *line = last.line;
    return last.what.c_str();
  }
}

void foreign_write(u64 start, u64 size) { global.foreign_write({start, size}); }

// This library is loaded under the driver's name, so a program that asks the driver finds one GPU.
int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
}
