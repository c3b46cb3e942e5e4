// Keeps the k nearest of the points that it is shown. Of equally near ones, the lower row wins.
#pragma once

#include "cpu/points/cloud.h"

ORT_EXT_BEGIN_ISA

// Whatever is within the limit is noted with no branch. When the notes pile up, the k best stay
// and set a closer limit.
template <class N>
class Shortlist {
  using V = VectorOf<N>;
  using Row = typename Cloud<N>::Row;
  using Rows = VectorOf<Row>;
  static constexpr int64_t kBlock = Cloud<N>::kBlock, kMostRanked = 128;

 public:
  explicit Shortlist(int64_t k) : k_(k) { make_room(); }

  // Only squared distances up to `limit` count, and not the point in row `skipped`.
  void restart(N limit, Row skipped) {
    count_ = 0, limit_ = limit, last_row_ = INT32_MAX, skipped_ = skipped;
  }

  bool rules_out(N distance, Row lowest_row) const {
    return distance > limit_ || (distance == limit_ && lowest_row > last_row_);
  }

  HWY_INLINE void offer(const V (&distances)[Cloud<N>::kVectors], const Row* rows) {
    for (const V distance : distances) {
      const Rows own = load<Rows>(std::exchange(rows, rows + V::kLanes));
      if (!any(distance <= V(limit_))) continue;
      const auto is_other = hn::RebindMask(typename V::Tag(), (!(own == Rows(skipped_))).raw);
      const auto is_kept = hn::And((distance <= V(limit_)).raw, is_other);
      hn::CompressStore(own.raw, hn::RebindMask(typename Rows::Tag(), is_kept),
                        typename Rows::Tag(), rows_.data() + count_);
      count_ +=
          hn::CompressStore(distance.raw, is_kept, typename V::Tag(), distances_.data() + count_);
    }
    if (HWY_UNLIKELY(count_ > capacity_)) make_room();
  }

  // The nearest come first.
  std::span<const Row> finish() {
    keep_best();
    return {rows_.data(), static_cast<size_t>(count_)};
  }

 private:
  HWY_NOINLINE void make_room() {
    if (count_ >= k_ + kBlock) keep_best();
    if (count_ + kBlock <= capacity_) return;
    capacity_ = std::min(std::max<int64_t>(2 * capacity_, 64), 2 * k_ + 2 * kBlock);
    for (auto* each : {&distances_, &spare_distances_}) each->resize(capacity_ + 3 * kBlock);
    for (auto* each : {&rows_, &spare_rows_}) each->resize(capacity_ + 3 * kBlock);
  }

  void keep_best() {
    count_ <= kMostRanked ? order_by_counting() : order_by_sorting();
    std::swap(distances_, spare_distances_), std::swap(rows_, spare_rows_);
    if (count_ >= k_) count_ = k_, limit_ = distances_[k_ - 1], last_row_ = rows_[k_ - 1];
  }

  // An entry's place is the number of those before it, which takes no branch.
  void order_by_counting() {
    const typename Rows::Tag d;
    Row places[kMostRanked + V::kLanes];
    for (int64_t at = 0; at < count_; at += V::kLanes) {
      // Distances are never negative, so their bits are in order too.
      const Rows own = hn::BitCast(d, load<V>(distances_.data() + at).raw),
                 rows = load<Rows>(rows_.data() + at);
      Rows place(0);
      for (int64_t other = 0; other < count_; ++other) {
        const Rows bound = own - Rows(hn::VecFromMask(d, (Rows(rows_[other]) < rows).raw));
        place = place -
                Rows(hn::VecFromMask(d, (Rows(std::bit_cast<Row>(distances_[other])) < bound).raw));
      }
      store(place, places + at);
    }
    for (int64_t i = 0; i < count_; ++i)
      spare_distances_[places[i]] = distances_[i], spare_rows_[places[i]] = rows_[i];
  }

  void order_by_sorting() {
    pairs_.clear();
    for (int64_t i = 0; i < count_; ++i) pairs_.emplace_back(distances_[i], rows_[i]);
    std::ranges::sort(pairs_);
    for (int64_t i = 0; i < count_; ++i) std::tie(spare_distances_[i], spare_rows_[i]) = pairs_[i];
  }

  int64_t k_, count_ = 0, capacity_ = 0;
  N limit_ = 0;
  Row last_row_ = 0, skipped_ = -1;
  std::vector<N> distances_, spare_distances_;
  std::vector<Row> rows_, spare_rows_;
  std::vector<std::pair<N, Row>> pairs_;
};

ORT_EXT_END_ISA
