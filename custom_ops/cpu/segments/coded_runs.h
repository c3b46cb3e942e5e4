// The inner loops over runs whose rows are quantized.
#pragma once

#include "cpu/segments/tiles.h"

ORT_EXT_BEGIN_ISA

// As reduce_wide_runs.
template <class Reducer>
bool reduce_coded_runs(const Messages& messages, const Batch<float>& batch);

ORT_EXT_END_ISA
