// A sample's products are computed in tiles on and below the diagonal, each of as many pairs as a
// vector has lanes. A table then says which product goes where in the output.
#include "ops/pairwise_dot.h"

#include "cpu/kernels.h"
#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kTaskProducts = 256 << 10;
constexpr int64_t kPairOverhead = 48;  // What a pair costs besides its columns, in products.
constexpr int64_t kBytesAhead = 4096;
constexpr int kMaxPairs = kMaxFeatures * kMaxFeatures;

// Lane i of the result is the sum of vectors[i * kStride].
template <int kStride = 1, class V>
HWY_INLINE V sum_each(const V* vectors) {
  if constexpr (kStride == V::kLanes) {
    return *vectors;
  } else {
    const typename V::Tag d;
    const V even = sum_each<2 * kStride>(vectors), odd = sum_each<2 * kStride>(vectors + kStride);
    return hn::Add(hn::InterleaveWholeLower(d, even.raw, odd.raw),
                   hn::InterleaveWholeUpper(d, even.raw, odd.raw));
  }
}

template <class T>
class Tiles {
 public:
  explicit Tiles(const PairwiseDotPlan& plan) : plan_(plan) {
    const Pairs pairs = plan.pairs;
    int product = 0;
    for_each_tile([&](int top, int left) {
      for (int lane = 0; lane < V::kLanes; ++lane, ++product) {
        const int row = top + lane / kColumns, column = left + lane % kColumns;
        if (row >= pairs.features || column > row) continue;
        if (const int at = pairs.position(row, column); at >= 0) sources_[at] = product;
        if (const int at = pairs.position(column, row); at >= 0) sources_[at] = product;
      }
    });
  }

  void compute(int64_t begin, int64_t end, T* out) const {
    const int features = plan_.pairs.features, count = plan_.pairs.count();
    const int64_t width = plan_.width;
    const int64_t ahead = kBytesAhead / (features * width * sizeof(T) + 1) + 1;
    const T* rows[kMaxFeatures];
    alignas(kCacheLine) Compute<T> products[kMaxPairs];
    for (int64_t sample = begin; sample < end; ++sample) {
      // The last feature fills up the last tiles.
      for (int i = 0; i < features + kColumns - 1 && i < kMaxFeatures; ++i) {
        rows[i] = plan_.features[std::min(i, features - 1)].template row<T>(sample);
      }
      Compute<T>* next = products;
      int fetched = 0;
      for_each_tile([&](int top, int left) HWY_ATTR {
        // There are more tiles than features, except where the hardware keeps up by itself.
        const Feature upcoming = plan_.features[std::min(fetched++, features - 1)];
        store(multiply_tile(rows + top, rows + left, width,
                            upcoming.row<T>(std::min(sample + ahead, end - 1)),
                            std::make_index_sequence<V::kLanes>()),
              next);
        next += V::kLanes;
      });
      for_each_vector<V>(count, [&](auto step) HWY_ATTR {
        const auto sources = load_first<VectorOf<Index>>(sources_ + step.at, step.count);
        step.store(V(hn::GatherIndex(typename V::Tag(), products, sources.raw)),
                   out + sample * count);
      });
    }
  }

 private:
  using V = VectorOf<T>;
  using Index = hwy::MakeSigned<Compute<T>>;
  static constexpr int kColumns = V::kLanes >= 8 ? 4 : 2, kRows = V::kLanes / kColumns;

  template <class Function>
  HWY_INLINE void for_each_tile(Function function) const {
    const int features = plan_.pairs.features;
    for (int top = 0; top < features; top += kRows) {
      for (int left = 0; left < top + kRows; left += kColumns) function(top, left);
    }
  }

  template <size_t... kPairs>
  HWY_INLINE static V multiply_tile(const T* const* rows, const T* const* columns, int64_t width,
                                    const T* upcoming, std::index_sequence<kPairs...>) {
    V totals[] = {(void(kPairs), V(0))...};
    for_each_vector<V>(width, [&](auto step) HWY_ATTR __attribute__((always_inline)) {
      prefetch(upcoming + step.at);
      ((totals[kPairs] = mul_add(step.load(rows[kPairs / kColumns]),
                                 step.load(columns[kPairs % kColumns]), totals[kPairs])),
       ...);
    });
    return sum_each(totals);
  }

  const PairwiseDotPlan& plan_;
  Index sources_[kMaxPairs];
};

}  // namespace

void pairwise_dot(Context& context) {
  const PairwiseDotPlan plan = plan_pairwise_dot(context);
  void* out = context.output(0, plan.output_shape());
  if (plan.samples == 0 || plan.pairs.count() == 0) return;
  const int64_t products = plan.pairs.count() * (plan.width + kPairOverhead);
  FloatTypes::visit(context.input(0).type, [&]<class T>(T) {
    const Tiles<T> tiles(plan);
    context.parallel_for_ranges(
        plan.samples, divide_up(kTaskProducts, products),
        [&](int64_t begin, int64_t end) { tiles.compute(begin, end, static_cast<T*>(out)); });
  });
}

ORT_EXT_END_ISA
