// DenseUpdate's modes, on floats and unsigned integers.

struct Assign {
  template <class V>
  ORT_EXT_INLINE V operator()(V update) const {
    return update;
  }
};

struct Add {
  template <class V>
  ORT_EXT_INLINE V operator()(V params, V update) const {
    return params + update;
  }
};

struct Subtract {
  template <class V>
  ORT_EXT_INLINE V operator()(V params, V update) const {
    return params - update;
  }
};
