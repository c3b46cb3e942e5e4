// What follows from who reads each value of a schedule, and until when.
#pragma once

#include "ops/schedule.h"

namespace ort_ext {

// Fills in Instruction::only_for.
void mark_parts_own(Schedule& schedule);

// Places each value that needs room.
void give_room(Schedule& schedule);

}  // namespace ort_ext
