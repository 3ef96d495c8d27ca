// Global and shared memory, and the checks on every access to them.
#pragma once
#include "warp.h"

struct Span {
  u64 start, size;
  bool overlaps(const Span& other) const { return start < other.start + other.size && other.start < start + size; }
};

struct Argument : Span {
  u64 scrap;  // so many bytes at its start take writes that nothing relies on
};

enum Use : u8 { READ, WRITE, IDLE_WRITE, ATOMIC };  // an idle write stores scrap, or what is already there

// A kernel sees its argument number n at (n + 1) << 40, so a pointer that strays onto a neighbour is still caught.
// Programs run one after another. Their accesses are logged, and searched for races when the launch ends.
class GlobalMemory {
  struct Access : Span {
    u32 program, atomics_before;  // in that program
    int line;
    Use use;
    bool early;  // before griddepcontrol.wait
  };
  using Log = std::vector<Access>;
  static constexpr u64 LONGEST = 512;  // neighbouring accesses are joined up to this size

  std::vector<Argument> arguments;
  std::vector<Log> logs;     // by argument
  std::vector<u32> atomics;  // by program
  bool overlapped;           // launched as a programmatic dependent
  Log unfinished;            // writes that such a launch can rely on only after its wait

  static void sort(Log& log) {
    std::sort(log.begin(), log.end(), [](auto& a, auto& b) { return a.start < b.start; });
  }

  template <class Test> static const Access* find(const Log& sorted, const Access& access, Test test) {
    auto before = [&](auto& other) { return other.start + LONGEST <= access.start; };
    auto other = std::partition_point(sorted.begin(), sorted.end(), before);
    for (; other != sorted.end() && other->start < access.start + access.size; other++) {
      if (other->overlaps(access) && test(*other)) return &*other;
    }
    return nullptr;
  }

  // Programs are ordered only by atomics: one after the first access, and one before the second.
  bool races(const Access& a, const Access& b) const {
    if (a.program == b.program || a.use == IDLE_WRITE || b.use == IDLE_WRITE) return false;
    if (a.use == ATOMIC && b.use == ATOMIC) return false;
    const Access &first = a.program < b.program ? a : b, &second = a.program < b.program ? b : a;
    return first.atomics_before == atomics[first.program] || (second.atomics_before == 0 && second.use != ATOMIC);
  }

  void check(const Access& access, const Log* writes) const {
    if (access.early && find(unfinished, access, [](auto&) { return true; })) {
      throw Fault{"read, before gdc_wait, of what the kernel before it writes", access.line};
    }
    if (writes && find(*writes, access, [&](auto& other) { return races(access, other); })) {
      throw Fault{"race in global memory: another program writes these bytes", access.line};
    }
  }

 public:
  bool someone_waited, triggered_early;

  void begin_launch(std::vector<Argument> given, bool dependent) {
    arguments = given, overlapped = dependent;
    someone_waited = triggered_early = false;
    logs.resize(arguments.size());
    for (Log& log : logs) log.clear();
    atomics.clear();
  }

  void begin_program() { atomics.push_back(0); }

  // `value` is what is about to be stored.
  [[gnu::always_inline]] u8* reach(const Warp& warp, u64 address, u32 size, u32 alignment, Use use,
                                   const void* value = nullptr) {
    u64 argument = (address >> 40) - 1;
    if (argument >= arguments.size()) [[unlikely]] throw Fault{"access through a pointer that is no argument's"};
    const Argument& span = arguments[argument];
    // Offset 2^39 is the argument's start, rounded down so as to keep its alignment.
    u64 start = (span.start & ~u64(1023)) + (address & ((u64(1) << 40) - 1)) - (u64(1) << 39);
    if (start < span.start || start + size > span.start + span.size) [[unlikely]] out_of_bounds(argument, start, use);
    if (start & (alignment - 1)) [[unlikely]] throw Fault{"misaligned access to global memory"};
    bool early = overlapped && !warp.waited;
    if (early && use != READ) [[unlikely]] throw Fault{"write before gdc_wait"};
    if (use == WRITE && (start < span.start + span.scrap || !memcmp((u8*)start, value, size))) use = IDLE_WRITE;

    Log& log = logs[argument];
    Access access{{start, size}, u32(atomics.size() - 1), atomics.back(), warp.now->line, use, early};
    atomics.back() += use == ATOMIC;
    if (!log.empty()) {
      Access& last = log.back();
      bool alike = last.line == access.line && last.program == access.program && last.use == use;
      alike = alike && last.early == early && last.atomics_before == access.atomics_before;
      if (alike && start - last.start <= last.size && start + size - last.start <= LONGEST) {
        last.size = std::max(last.size, start + size - last.start);
        return (u8*)start;
      }
    }
    log.push_back(access);
    return (u8*)start;
  }

  [[noreturn, gnu::noinline]] void out_of_bounds(u64 argument, u64 start, Use use) const {
    using std::to_string;
    const Span& span = arguments[argument];
    int64_t byte = start - span.start;
    string place = "byte " + to_string(byte < 0 ? byte : std::max<int64_t>(byte, span.size)) + " of " + to_string(span.size);
    throw Fault{(use == READ ? "read" : "write") + (" out of bounds: " + place) + " in #" + to_string(argument)};
  }

  void end_launch() {
    Log writes;
    std::vector<Span> written;
    for (size_t argument = 0; argument < logs.size(); argument++) {
      size_t before = writes.size();
      std::ranges::copy_if(logs[argument], back_inserter(writes), [](auto& access) { return access.use != READ; });
      if (writes.size() > before) written.push_back(arguments[argument]);
    }
    sort(writes);
    for (size_t argument = 0; argument < logs.size(); argument++) {
      bool changes = std::ranges::any_of(written, [&](auto& span) { return span.overlaps(arguments[argument]); });
      for (const Access& access : logs[argument]) check(access, changes ? &writes : nullptr);
    }
    // A kernel that lets the next one start before it has waited hands its own hazards on.
    if (overlapped && (triggered_early || !someone_waited)) {
      writes.insert(writes.end(), unfinished.begin(), unfinished.end());
      sort(writes);
    }
    unfinished = std::move(writes);
  }

  // The last work on the stream was no Triton kernel, and wrote `span`.
  void foreign_write(Span span) {
    unfinished.clear();
    for (u64 done = 0; done < span.size; done += LONGEST) {
      unfinished.push_back({{span.start + done, std::min(LONGEST, span.size - done)}});
    }
  }
};

// Warps run one after another from barrier to barrier. Between two barriers each byte remembers who used it.
class SharedMemory {
  static constexpr u8 NOBODY = 0, SEVERAL = 255;
  std::vector<u8> bytes, writers, readers;

  void check_bounds(u32 address, u32 size) const {
    if (u64(address) + size > bytes.size()) [[unlikely]] throw Fault{"access out of bounds in shared memory"};
    if (address & (size - 1)) [[unlikely]] throw Fault{"misaligned access to shared memory"};
  }

  void use(u32 address, u32 size) { lowest = std::min(lowest, address), highest = std::max(highest, address + size); }
  u32 lowest = ~0u, highest = 0;  // used since the last barrier

 public:
  void begin_program(u32 size) {
    barrier();
    bytes.assign(size, 255);  // NaN in every format
    writers.resize(size), readers.resize(size);
  }

  void barrier() {
    if (lowest < highest) {
      memset(&writers[lowest], NOBODY, highest - lowest);
      memset(&readers[lowest], NOBODY, highest - lowest);
    }
    lowest = ~0u, highest = 0;
  }

  template <int size> void load(const Warp& warp, u32 address, void* into) {
    check_bounds(address, size), use(address, size);
    u8 me = warp.index + 1, race = 0;
    u8 *__restrict writer = &writers[address], *__restrict reader = &readers[address];
    for (int byte = 0; byte < size; byte++) {
      race |= (writer[byte] != NOBODY) & (writer[byte] != me);
      reader[byte] = (reader[byte] == NOBODY) | (reader[byte] == me) ? me : SEVERAL;
    }
    if (race) throw Fault{"race in shared memory: read of what another warp wrote since the last barrier"};
    memcpy(into, &bytes[address], size);
  }

  // Warps may store the same value side by side, as they do for a tensor that each holds a copy of.
  template <int size> void store(const Warp& warp, u32 address, const void* from) {
    check_bounds(address, size), use(address, size);
    u8 me = warp.index + 1, race = 0;
    u8 *__restrict writer = &writers[address], *__restrict reader = &readers[address];
    for (int byte = 0; byte < size; byte++) {
      race |= ((writer[byte] != NOBODY) & (writer[byte] != me)) | ((reader[byte] != NOBODY) & (reader[byte] != me));
      writer[byte] = me;
    }
    if (race && memcmp(&bytes[address], from, size)) {
      throw Fault{"race in shared memory: write over what another warp used since the last barrier"};
    }
    memcpy(&bytes[address], from, size);
  }
};

inline GlobalMemory global;
inline SharedMemory shared;
inline const u8* parameters;   // eight bytes each
inline std::vector<u8> local;  // LOCAL_BYTES for each thread
constexpr u32 LOCAL_BYTES = 256;
