#include "cpu/segments/by_tables.h"

ORT_EXT_BEGIN_ISA

void reduce_by_tables(Context& context, const SegmentPlan& plan, int64_t parts, void* out) {
  visit_type_and_reducer(plan, [&]<class T, class Reducer>(T, Reducer) {
    const Tables<Compute<T>, Reducer> tables(context, plan, parts);
    tables.template add_messages<T>();
    tables.merge([&](int64_t first, int64_t end) {
      write_table(Sink<T, Reducer>(plan, out), tables.merged(), 0, first, end);
    });
  });
}

ORT_EXT_END_ISA
