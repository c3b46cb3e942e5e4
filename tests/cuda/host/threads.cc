// Runs each thread of a block as a fiber, which yields at shuffles, votes and barriers.
//
// A warp runs as far as it can before the next one starts, and successive blocks take their warps
// and lanes in opposite orders, so that a missing barrier reads stale memory. A shuffle or barrier
// that some threads never reach is a fault.
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace emulation {
namespace {

constexpr unsigned kWarp = 32, kLargestBlock = 1024;
constexpr size_t kStackBytes = 257 * 1024;  // Not a power of two, or all would share cache sets.

struct Fiber {
  void* registers[5];  // For __builtin_setjmp. swapcontext would make a system call each time.
};

enum class Stop { kExit, kExchange, kBarrier };

struct Thread {
  Fiber* fiber;
  Stop stop;
  int line;
  uint32_t value;
};

const std::function<void()>* kernel;
Thread threads[kLargestBlock];
Fiber scheduler, *running;
std::vector<Fiber*> idle_fibers;
uint32_t exchanged[kWarp];
bool any_voted, backwards;

// AddressSanitizer would take the jump for an exception, and forget the stack's red zones.
[[gnu::noipa, gnu::no_sanitize_address]] void jump_to(Fiber& fiber) {
  __builtin_longjmp(fiber.registers, 1);
}

[[gnu::noipa, gnu::no_sanitize_address]] void switch_fiber(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers) == 0) jump_to(to);
}

void yield(Stop stop, int line, uint32_t value) {
  threads[threadIdx.x] = {running, stop, line, value};
  switch_fiber(*running, scheduler);
}

void run_threads_forever() {
  while (true) {
    (*kernel)();
    yield(Stop::kExit, 0, 0);
  }
}

[[gnu::noipa]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) fault("no memory for a thread's stack");
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_threads_forever, 0);
  running = new Fiber;
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&context);
}

void resume(unsigned index) {
  Thread& thread = threads[index];
  threadIdx.x = index;
  if (!thread.fiber && !idle_fibers.empty()) {
    thread.fiber = idle_fibers.back();
    idle_fibers.pop_back();
  }
  running = thread.fiber;
  if (running) {
    switch_fiber(scheduler, *running);
  } else {
    start_fiber();
  }
  if (thread.stop == Stop::kExit) idle_fibers.push_back(std::exchange(thread.fiber, nullptr));
}

unsigned in_turn(unsigned i, unsigned count) { return backwards ? count - 1 - i : i; }

Stop common_stop(std::span<const Thread> group) {
  for (const Thread& thread : group) {
    if (thread.stop != group[0].stop || thread.line != group[0].line) {
      fault("threads diverged at a shuffle, vote or barrier");
    }
  }
  return group[0].stop;
}

void run_warp_to_barrier(unsigned first) {
  const unsigned lanes = std::min(kWarp, blockDim.x - first);
  while (true) {
    for (unsigned lane = 0; lane < lanes; ++lane) resume(first + in_turn(lane, lanes));
    if (common_stop({threads + first, lanes}) != Stop::kExchange) return;
    if (lanes < kWarp) fault("a shuffle or vote names lanes that the block does not have");
    for (unsigned lane = 0; lane < kWarp; ++lane) exchanged[lane] = threads[first + lane].value;
  }
}

void run_block() {
  const std::span block(threads, blockDim.x);
  const unsigned warps = (blockDim.x + kWarp - 1) / kWarp;
  do {
    for (unsigned warp = 0; warp < warps; ++warp) run_warp_to_barrier(in_turn(warp, warps) * kWarp);
    any_voted = std::ranges::any_of(block, &Thread::value);
  } while (common_stop(block) == Stop::kBarrier);
}

}  // namespace

void fault(const char* what) {
  std::fprintf(stderr, "Emulated CUDA: %s\n", what);
  std::abort();
}

void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread) {
  kernel = &thread;
  gridDim = grid;
  blockDim = block;
  // Odd blocks first, and then even ones from the end: nothing may depend on their order.
  for (unsigned i = 0; i < grid.x; ++i) {
    blockIdx.x = i < grid.x / 2 ? 2 * i + 1 : 2 * (grid.x - 1 - i);
    backwards = (i + grid.x) % 2;
    run_block();
  }
}

std::span<const uint32_t, 32> exchange_in_warp(unsigned mask, uint32_t value, int line) {
  if (mask != 0xffffffff) fault("only whole warps are emulated");
  yield(Stop::kExchange, line, value);
  return exchanged;
}

bool barrier(bool vote, int line) {
  yield(Stop::kBarrier, line, vote);
  return any_voted;
}

}  // namespace emulation
