#include "cpu/elementwise.h"

#include <cstring>

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kBlock = 1024;             // Elements of a broadcast operand expanded at a time.
constexpr int64_t kTaskElements = 16 << 10;  // Less work is not worth waking a thread.
constexpr int64_t kMaxTasks = 128;
constexpr int64_t kStreamBytes = 16 << 20;  // A larger output would not stay in the cache anyway.
constexpr size_t kLargestElement = 8;

// Writes the operand's elements for the output's [begin, begin + size), and up to a vector more.
template <class Bits>
void expand_as(const Operand& operand, int64_t begin, int64_t size, Bits* to) {
  using V = VectorOf<Bits>;
  int64_t index[Operand::kMaxAxes] = {};
  for (int64_t axis = 0, rest = begin; axis < operand.axes; rest /= operand.sizes[axis++]) {
    index[axis] = rest % operand.sizes[axis];
  }
  const int64_t length = operand.sizes[0];
  const bool repeats = operand.strides[0] == 0;
  int64_t row = operand.offset(begin - index[0]), column = index[0];
  for (const Bits* end = to + size; to < end; column = 0) {
    const int64_t run = std::min(length - column, end - to);
    const Bits* from = static_cast<const Bits*>(operand.data) + row;
    if (repeats) {
      const V element(*from);
      for (int64_t i = 0; i < run; i += V::kLanes) store(element, to + i);
    } else {
      convert(from + column, run, to);
    }
    to += run;
    for (int axis = 1; axis < operand.axes; ++axis) {
      row += operand.strides[axis];
      if (++index[axis] < operand.sizes[axis]) break;
      row -= operand.strides[axis] * operand.sizes[axis];
      index[axis] = 0;
    }
  }
}

// Gives one task an operand's elements in the output's order.
class Reader {
 public:
  void open(const Operand& operand, size_t element_size, int64_t task_size) {
    operand_ = &operand;
    element_size_ = element_size;
    // A short pattern that only repeats, such as a bias, is expanded once and read at an offset.
    if (operand.strides[operand.axes - 1] != 0) return;
    const int64_t period = product(std::span(operand.sizes, operand.axes - 1));
    if (period > kBlock || task_size <= kBlock) return;
    period_ = period;
    expand(0, period + kBlock);
  }

  // `size` is at most kBlock, unless the operand is dense.
  const std::byte* read(int64_t begin, int64_t size) {
    if (operand_->is_dense()) {
      return static_cast<const std::byte*>(operand_->data) + begin * element_size_;
    }
    if (period_ != 0) return buffer_ + begin % period_ * element_size_;
    if (begin + size > same_until_) {
      expand(begin, size);
      // One element for a whole channel, such as Snake's alpha, need not be written again.
      const int64_t run = operand_->sizes[0];
      if (operand_->strides[0] == 0) same_until_ = begin - begin % run + run;
    }
    return buffer_;
  }

  // Fewer than kLoopStep elements, followed by zeros.
  const std::byte* read_padded(int64_t begin, int64_t size) {
    std::memmove(buffer_, read(begin, size), size * element_size_);
    std::memset(buffer_ + size * element_size_, 0, (kLoopStep - size) * element_size_);
    return buffer_;
  }

 private:
  void expand(int64_t begin, int64_t size) {
    const auto as = [&]<class Bits>(Bits) {
      if (sizeof(Bits) == element_size_) {
        expand_as(*operand_, begin, size, reinterpret_cast<Bits*>(buffer_));
      }
    };
    as(uint8_t{}), as(uint16_t{}), as(uint32_t{}), as(uint64_t{});
  }

  const Operand* operand_;
  size_t element_size_;
  int64_t period_ = 0, same_until_ = 0;
  alignas(kCacheLine) std::byte buffer_[2 * kBlock * kLargestElement + HWY_MAX_BYTES];
};

}  // namespace

void run_elementwise(Context& context, const ElementwisePlan& plan, Loop loop, const void* function,
                     DType out_type) {
  auto* out = static_cast<std::byte*>(context.output(0, plan.shape));
  const int64_t in_size = size_of(plan.type), out_size = size_of(out_type);
  const size_t operands = plan.operands.size();
  const bool dense = std::ranges::all_of(plan.operands, &Operand::is_dense);
  const bool in_place = std::ranges::count(plan.operands, out, &Operand::data) > 0;
  const bool streams = plan.size * out_size >= kStreamBytes && !in_place &&
                       reinterpret_cast<uintptr_t>(out) % kCacheLine == 0;

  const int64_t tasks = std::clamp<int64_t>(plan.size / kTaskElements, 1, kMaxTasks);
  const int64_t task_size = round_up(divide_up(std::max<int64_t>(plan.size, 1), tasks), kLoopStep);
  context.parallel_for(divide_up(plan.size, task_size), [&](int64_t task) {
    int64_t at = task * task_size;
    const int64_t end = std::min(at + task_size, plan.size);
    Reader readers[kMaxOperands];
    for (size_t i = 0; i < operands; ++i) readers[i].open(plan.operands[i], in_size, end - at);

    while (end - at >= kLoopStep) {
      const int64_t whole = (end - at) / kLoopStep * kLoopStep;
      Span span = {{}, out + at * out_size, dense ? whole : std::min(whole, kBlock), streams};
      for (size_t i = 0; i < operands; ++i) span.inputs[i] = readers[i].read(at, span.size);
      loop(function, span);
      at += span.size;
    }
    if (at < end) {
      alignas(kCacheLine) std::byte tail[kLoopStep * kLargestElement];
      Span span = {{}, tail, kLoopStep, false};
      for (size_t i = 0; i < operands; ++i) span.inputs[i] = readers[i].read_padded(at, end - at);
      loop(function, span);
      std::memcpy(out + at * out_size, tail, (end - at) * out_size);
    }
    if (streams) hwy::FlushStream();
  });
}

ORT_EXT_END_ISA
