// Products, strictly in the messages' order and from the base: in any other order, finite factors
// with a finite product can overflow on the way.
#pragma once

#include "cpu/segments/order.h"

ORT_EXT_BEGIN_ISA

// False if the order proves wrong or an index is bad; the output is then unfinished.
bool multiply_in_order(Context& context, const SegmentPlan& plan, const Order& order, void* out);

ORT_EXT_END_ISA
