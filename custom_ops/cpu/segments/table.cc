#include "cpu/segments/table.h"

ORT_EXT_BEGIN_ISA

bool spread_hot_row(int32_t* slots, int count, int32_t first_spare, int32_t& hot_row) {
  constexpr int kSample = 48;
  if (count < kSample) return false;
  const auto votes_for = [slots](int32_t candidate) {
    int votes = 0;
    for (int i = 0; i < kSample; ++i) votes += slots[i] == candidate;
    return votes;
  };
  // The last winner defends its title against one challenger.
  const int held = votes_for(hot_row), challenged = votes_for(slots[count - 1]);
  if (challenged > held) hot_row = slots[count - 1];
  if (std::max(held, challenged) < kSample / 8) return false;

  const int32_t hot = hot_row;
  for (int i = 0; i < count; ++i) {
    slots[i] = slots[i] == hot ? first_spare + (i & (kSpareRows - 1)) : slots[i];
  }
  return true;
}

ORT_EXT_END_ISA
