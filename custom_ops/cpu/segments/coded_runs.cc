#include "cpu/segments/coded_runs.h"

ORT_EXT_BEGIN_ISA
namespace {

using V = VectorOf<float>;

// One load fills a vector, or with nibbles two: one with the even columns and one with the odd.
template <Code kCode>
constexpr int kVectorsPerLoad = kCode == Code::kNibble ? 2 : 1;

template <Code kCode>
using Stored = std::conditional_t<kCode == Code::kFloat16, Float16,
                                  std::conditional_t<kCode == Code::kInt8, int8_t, uint8_t>>;

// Signed nibbles come out 8 too large, given a `flip` of 0x88.
template <Code kCode, bool kWhole>
HWY_INLINE void load_codes(const Stored<kCode>* from, int64_t count, int flip, V* to) {
  if constexpr (kCode == Code::kFloat16) {
    *to = Step<V, kWhole>{0, count}.load(from);
  } else {
    const hn::Rebind<Stored<kCode>, V::Tag> bytes;
    const hn::RebindToSigned<V::Tag> d;
    const auto codes =
        hn::PromoteTo(d, kWhole ? hn::LoadU(bytes, from) : hn::LoadN(bytes, from, count));
    if constexpr (kCode == Code::kNibble) {
      const auto both = hn::Xor(codes, hn::Set(d, flip));
      to[0] = hn::ConvertTo(V::Tag(), hn::And(both, hn::Set(d, 15)));
      to[1] = hn::ConvertTo(V::Tag(), hn::ShiftRight<4>(both));
    } else {
      *to = hn::ConvertTo(V::Tag(), codes);
    }
  }
}

// The tile lies within one block of columns. Only one of a single load may be partial.
template <Code kCode, class Reducer, int kLoads, bool kWhole = true>
HWY_NOINLINE bool reduce_tile(const Messages& messages, const Batch<float>& batch, Columns tile) {
  using T = Stored<kCode>;
  constexpr int kPerLoad = kVectorsPerLoad<kCode>, kBytes = kLoads * V::kLanes * sizeof(T);
  const Codes codes = messages.codes;
  const Block& block = batch.block;
  const int64_t lead = lead_for(std::max(kBytes, kCacheLine), messages.rows * codes.row_bytes);
  const int64_t first = tile.begin / kPerLoad, own_block = tile.begin / codes.block_size;
  const Source<uint8_t> rows(block, codes.row_bytes, lead);
  const Source<float> weights(block, 0, lead);
  const bool is_weighted = messages.weighted,
             is_by_row = codes.scale_stride || codes.zero_point_stride;
  const int flip = kCode == Code::kNibble && codes.is_signed ? 0x88 : 0;
  const CodeScale shared = is_by_row ? CodeScale{} : codes.scale_at(0, 0);

  int64_t i = block.start[batch.first];
  for (int64_t run = batch.first; run < batch.first + batch.count; ++run) {
    V totals[kLoads * kPerLoad];
    for (V& total : totals) total = Reducer::template identity<V>();
    for (const int64_t end = block.start[run + 1]; i < end; ++i) {
      if (rows.is_past_limit(i)) return false;
      const void* later = rows.later_row(i);
#pragma GCC unroll 4
      for (int at = 0; at < kBytes; at += kCacheLine) prefetch(later, first * sizeof(T) + at);
      prefetch(later, codes.is_fused ? codes.row_bytes - 1 : first * sizeof(T) + kBytes - 1);

      V factor(1), offset(shared.offset - (flip & 8)), scale(shared.scale);
      if (codes.is_fused) {
        std::conditional_t<kCode == Code::kNibble, Float16, float> pair[2];
        codes.read_ending(rows.row(i), pair);
        factor = broadcast<V>(pair[0]), offset = broadcast<V>(pair[1]);
      } else if (is_by_row) {
        const uint64_t upcoming = block.rows.values[i + lead];
        prefetch(codes.scales, upcoming * codes.scale_stride * sizeof(float));
        prefetch(codes.zero_points, upcoming * codes.zero_point_stride / kPerLoad);
        const CodeScale own = codes.scale_at(block.rows.values[i], own_block);
        offset = V(own.offset - (flip & 8)), scale = V(own.scale);
      }
      if (is_weighted) scale = scale * V(*weights.weights(i));

      const T* row = reinterpret_cast<const T*>(rows.row(i)) + first;
#pragma GCC unroll 8
      for (int k = 0; k < kLoads; ++k) {
        V loaded[kPerLoad];
        load_codes<kCode, kWhole>(row + k * V::kLanes, tile.count / kPerLoad, flip, loaded);
        for (int part = 0; part < kPerLoad; ++part) {
          V& total = totals[k * kPerLoad + part];
          const V x =
              kCode == Code::kFloat16 ? loaded[part] : mul_add(loaded[part], factor, offset);
          total = combine_weighted<Reducer>(total, x, scale);
        }
      }
    }

    float* to = batch.out ? batch.out + block.segment[run] * messages.width + tile.begin
                          : batch.totals + (run - batch.first) * batch.stride +
                                (tile.begin - batch.columns.begin);
    float partial[kPerLoad * V::kLanes];
#pragma GCC unroll 8
    for (V& total : totals) {
      if (batch.averages)
        total = finish<Sum, float>({Reduction::kMean}, total, V(block.count(run)), total);
    }
#pragma GCC unroll 8
    for (int k = 0; k < kLoads * kPerLoad; k += kPerLoad) {
      float* at = kWhole ? to + k * V::kLanes : partial;
      kPerLoad == 1
          ? store(totals[k], at)
          : hn::StoreInterleaved2(totals[k].raw, totals[k + kPerLoad - 1].raw, V::Tag(), at);
    }
    if (!kWhole) convert(partial, tile.count, to);
  }
  return true;
}

template <Code kCode, class Reducer, int kLoads>
bool reduce_tiles(const Messages& messages, const Batch<float>& batch, Columns all, int64_t at) {
  constexpr int64_t kColumns = kLoads * kVectorsPerLoad<kCode> * V::kLanes;
  const int64_t end = all.begin + all.count;
  for (; at + kColumns <= end; at += kColumns) {
    if (!reduce_tile<kCode, Reducer, kLoads>(messages, batch, {at, kColumns})) return false;
  }
  if constexpr (kLoads > 1) {
    return reduce_tiles<kCode, Reducer, kLoads / 2>(messages, batch, all, at);
  } else if (all.count < kColumns) {
    return reduce_tile<kCode, Reducer, 1, false>(messages, batch, all);
  } else {  // A partial load is slow, so the last tile overlaps the one before.
    return at == end || reduce_tile<kCode, Reducer, 1>(messages, batch, {end - kColumns, kColumns});
  }
}

template <Code kCode, class Reducer>
bool reduce_blocks(const Messages& messages, const Batch<float>& batch) {
  constexpr int kLoads = kIsFavoured<float, Reducer> ? 8 / kVectorsPerLoad<kCode> : 1;
  const int64_t size = messages.codes.block_size, end = batch.columns.begin + batch.columns.count;
  for (int64_t at = batch.columns.begin, next; at < end; at = next) {
    next = std::min((at / size + 1) * size, end);
    if (!reduce_tiles<kCode, Reducer, kLoads>(messages, batch, {at, next - at}, at)) return false;
  }
  return true;
}

// A wide row takes several passes. With few rows in each, their pages and shared lines are still
// at hand in the next.
template <Code kCode, class Reducer>
bool reduce_few_at_a_time(const Messages& messages, const Batch<float>& batch) {
  constexpr int64_t kFewestRows = 24;
  if (batch.columns.count <= 8 * V::kLanes) return reduce_blocks<kCode, Reducer>(messages, batch);
  Batch<float> few = batch;
  for (const int64_t end = batch.first + batch.count; few.first < end; few.first += few.count) {
    const auto* start = &batch.block.start[few.first];
    for (few.count = 1; few.first + few.count < end && start[few.count] - *start < kFewestRows;)
      ++few.count;
    if (!batch.out) few.totals = batch.totals + (few.first - batch.first) * batch.stride;
    if (!reduce_blocks<kCode, Reducer>(messages, few)) return false;
  }
  return true;
}

}  // namespace

template <class Reducer>
bool reduce_coded_runs(const Messages& messages, const Batch<float>& batch) {
  using enum Code;
  const Code code = messages.codes.code;
  return (code == kUint8    ? reduce_few_at_a_time<kUint8, Reducer>
          : code == kInt8   ? reduce_few_at_a_time<kInt8, Reducer>
          : code == kNibble ? reduce_few_at_a_time<kNibble, Reducer>
                            : reduce_few_at_a_time<kFloat16, Reducer>)(messages, batch);
}

template bool reduce_coded_runs<Sum>(const Messages&, const Batch<float>&);
template bool reduce_coded_runs<Minimum>(const Messages&, const Batch<float>&);
template bool reduce_coded_runs<Maximum>(const Messages&, const Batch<float>&);

ORT_EXT_END_ISA
