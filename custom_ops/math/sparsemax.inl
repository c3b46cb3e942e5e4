// The search for Sparsemax's threshold t, at which the scores z = x - max(x) that exceed it do so
// by 1 in total. That total is convex and piecewise linear in t, so Newton's method from t = -1
// climbs to the answer with no sort, and most steps rule out half the scores or more.

// What one pass finds of the scores above t.
template <class V>
struct Excess {
  V total;  // The sum of z - t, good to a few ULP.
  V count;
  V smallest;  // The least z - t.
};

// Moves t, and tells whether it is now the answer.
//
// An unchanged count does not mean that it is: beside a million ties a step can be too small to
// move t at all. So a step is final only if it passes no score; others aim just short, lest
// rounding carry t too far, but always move.
template <class V>
ORT_EXT_INLINE auto advance_threshold(V& t, Excess<V> excess) {
  const V epsilon = by_precision<V>(0x1p-23, 0x1p-52);
  const V step = at_least((excess.total - V(1)) / excess.count, V(0));
  const V margin = step * epsilon * V(8);
  // From a large total, one more pass is what makes the outputs sum to 1 closely.
  const auto done = (step == V(0)) | ((excess.smallest > step + margin) & (excess.total < V(32)));
  t = t + select(done, step, at_least(step - margin, -t * epsilon * V(0.75)));
  return done;
}

// The row's maximum, or NaN where the row has no projection.
template <class V>
ORT_EXT_INLINE V usable_maximum(V top) {
  return select(magnitude(top) < V(kInfinity<Lane<V>>), top, V(kNaN<Lane<V>>));
}

// `mean` is that of dy where y > 0.
template <class V>
ORT_EXT_INLINE V sparsemax_slope(V dy, V y, V mean) {
  return select(either_is_nan(dy, y), V(kNaN<Lane<V>>), select(y > V(0), dy - mean, V(0)));
}
