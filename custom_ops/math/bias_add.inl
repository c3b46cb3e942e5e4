// BiasAdd, without and with a residual.

struct BiasAdd {
  bool rectifies;

  template <class V>
  ORT_EXT_INLINE V operator()(V x, V bias) const {
    return rectifies ? at_least(x + bias, V(0)) : x + bias;
  }

  template <class V>
  ORT_EXT_INLINE V operator()(V x, V bias, V residual) const {
    return (*this)(x + bias, residual);
  }
};
