#include "cpu/sort.h"

#include <utility>

#include "cpu/memory.h"

ORT_EXT_BEGIN_ISA
namespace {

constexpr int64_t kPartKeys = 16 << 10;
constexpr int64_t kMaxParts = 64;

// Words with the same digit wait on each other's counter. So where one digit fills much of a chunk,
// vectors set its words aside for use_alike(digit, words, count); the others go to use(word).
template <class Use, class UseAlike>
HWY_INLINE void for_each_word(std::span<const uint64_t> words, Digit digit, const void* upcoming,
                              Use use, UseAlike use_alike) {
  using V = VectorOf<uint64_t>;
  constexpr int64_t kChunk = 256, kSample = 16, kLine = kCacheLine / sizeof(uint64_t);
  const V digit_bits(digit.mask << digit.shift);
  for (int64_t at = 0; at < std::ssize(words); at += kChunk) {
    const uint64_t* chunk = words.data() + at;
    int64_t count = std::min(kChunk, std::ssize(words) - at);
    const uint64_t last = chunk[count - 1];
    const auto is_alike = [&](V word) HWY_ATTR {
      return V(hn::And(hn::Xor(word.raw, V(last).raw), digit_bits.raw)) == V(0);
    };
    int votes = 0;
    for (int i = 0; count > kSample && i < kSample; i += V::kLanes) {
      votes += is_alike(load<V>(chunk + i)).count();
    }

    uint64_t alike[kChunk + V::kLanes], others[kChunk + V::kLanes];
    if (2 * votes >= kSample) {
      int64_t found = 0, i = 0;
      for (; i + V::kLanes <= count; i += V::kLanes) {
        prefetch(upcoming, (at + i) * sizeof(uint64_t));
        const V word = load<V>(chunk + i);
        const auto matches = is_alike(word);
        store(V(hn::Compress(word.raw, matches.raw)), alike + found);
        store(V(hn::CompressNot(word.raw, matches.raw)), others + i - found);
        found += matches.count();
      }
      use_alike(digit.of(last), alike, found);
      convert(chunk + i, count - i, others + i - found);
      chunk = others, count -= found;
    }

    int64_t i = 0;
    for (; i + kLine <= count; i += kLine) {
      prefetch(upcoming, (at + i) * sizeof(uint64_t));
#pragma GCC unroll 8
      for (int k = 0; k < kLine; ++k) use(chunk[i + k]);
    }
    for (; i < count; ++i) use(chunk[i]);
  }
}

}  // namespace

void count_digits(std::span<const uint64_t> words, Digit digit, int64_t* counts,
                  const void* upcoming) {
  for_each_word(
      words, digit, upcoming, [=](uint64_t word) { ++counts[digit.of(word)]; },
      [=](uint64_t value, const uint64_t*, int64_t count) { counts[value] += count; });
}

void distribute(std::span<const Key> keys, Digit digit, int64_t* next, Key* to,
                const void* upcoming) {
  auto* words = reinterpret_cast<uint64_t*>(to);
  for_each_word(
      words_of(keys), digit, upcoming,
      [=](uint64_t word) {
        uint64_t* place = words + next[digit.of(word)]++;
        *place = word;
        prefetch(place, kCacheLine);
      },
      [=](uint64_t value, const uint64_t* alike, int64_t count) HWY_ATTR {
        convert(alike, count, words + next[value]);
        next[value] += count;
      });
}

// Lowest digit first. Each part of the input has its own counters, so the work is even however the
// groups are skewed.
void sort_by_group(Context& context, Key*& keys, Key*& spare, int64_t count,
                   int64_t largest_group) {
  const int bits = std::bit_width(static_cast<uint64_t>(largest_group));
  if (bits == 0 || count < 2) return;
  const int widest =
      std::clamp<int>(std::bit_width(static_cast<uint64_t>(count)), 4, kMaxDigitBits);
  const int digit_bits = static_cast<int>(divide_up(bits, divide_up(bits, widest)));
  const int64_t buckets = int64_t{1} << digit_bits;
  const int64_t parts = std::clamp<int64_t>(count / kPartKeys, 1, kMaxParts);
  int64_t* counters = context.scratch<int64_t>(parts * buckets);
  const auto part_of = [&](int64_t part) {
    return std::span<const Key>(keys + count * part / parts, keys + count * (part + 1) / parts);
  };

  for (int done = 0; done < bits; done += digit_bits) {
    const Digit digit = {kPositionBits + done, static_cast<uint64_t>(buckets - 1)};
    context.parallel_for(parts, [&](int64_t part) {
      std::fill_n(counters + part * buckets, buckets, 0);
      count_digits(words_of(part_of(part)), digit, counters + part * buckets, part_of(part).data());
    });
    for (int64_t bucket = 0, start = 0; bucket < buckets; ++bucket) {
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t keys_here = std::exchange(counters[part * buckets + bucket], start);
        start += keys_here;
      }
    }
    context.parallel_for(parts, [&](int64_t part) {
      distribute(part_of(part), digit, counters + part * buckets, spare, part_of(part).data());
    });
    std::swap(keys, spare);
  }
}

ORT_EXT_END_ISA
