#include "ops/in_top_k.h"

#include "cpu/kernels.h"
#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kTaskScores = 32 << 10;
constexpr int64_t kRowOverhead = 64;  // What starting a row costs, in scores.
constexpr int64_t kRowsAhead = 8;

// Reading stops, with a void answer, once `may_read` is false.
template <class T, class MayRead>
bool is_hit(const T* scores, int64_t classes, int64_t target, int64_t k, MayRead& may_read) {
  using V = VectorOf<T>;
  if (target < 0 || target >= classes) return false;
  const V bar = broadcast<V>(scores[target]);
  int64_t above = 0;
  // Most misses show within the first few scores; after those, the test is made less often.
  for (int64_t at = 0, stretch = 32; at < classes; at += stretch, stretch = 128) {
    V poison(0);  // Times 0, an infinity is NaN too.
    for_each_vector<V>(std::min(stretch, classes - at), [&](auto step) HWY_ATTR {
      const V score = step.load(scores + at, bar);
      above += (score > bar).count();
      poison = mul_add(score, V(0), poison);
    });
    if (!may_read(stretch) || above >= k || any(is_nan(poison))) return false;
  }
  return true;
}

// Returns the first row that is left. may_read(n) is asked for each n scores.
template <class T, class MayRead>
int64_t find_hits(const InTopKPlan plan, int64_t begin, int64_t end, bool* hits, MayRead may_read) {
  const auto* scores = static_cast<const T*>(plan.predictions);
  for (int64_t row = begin; row < end; ++row) {
    if (const int64_t next = row + kRowsAhead; next < end) {
      const T* ahead = scores + next * plan.classes;
      prefetch(ahead), prefetch(ahead, kCacheLine);
      prefetch(ahead + std::clamp<int64_t>(plan.targets[next], 0, plan.classes));
    }
    hits[row] =
        is_hit(scores + row * plan.classes, plan.classes, plan.targets[row], plan.k, may_read);
    if (!may_read(0)) return row;
  }
  return end;
}

}  // namespace

void in_top_k(Context& context) {
  const InTopKPlan plan = plan_in_top_k(context);
  auto* hits = static_cast<bool*>(context.output(0, {plan.rows}));
  if (plan.rows == 0) return;
  const int64_t rows_per_task = divide_up(kTaskScores, plan.classes + kRowOverhead);
  FloatTypes::visit(context.input(0).type, [&]<class T>(T) {
    // A few rows that miss early, however long, are done before another thread would wake.
    const bool is_few = plan.rows < kTaskScores / kRowOverhead;
    const auto one_task = [left = kTaskScores](int64_t n) mutable { return (left -= n) >= 0; };
    const int64_t done = is_few ? find_hits<T>(plan, 0, plan.rows, hits, one_task) : 0;
    context.parallel_for_ranges(plan.rows - done, rows_per_task, [&](int64_t begin, int64_t end) {
      find_hits<T>(plan, done + begin, done + end, hits, [](int64_t) { return true; });
    });
  });
}

ORT_EXT_END_ISA
