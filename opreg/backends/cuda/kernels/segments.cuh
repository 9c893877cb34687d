// Vocabulary sizes are often odd, so each row is divided at its own aligned addresses: into a body of whole vectors,
// and an edge of the few elements on either side.
//
// Constants: RAGGED, if a row may start or end unaligned; and those of tensors.cuh.
#pragma once
#include "tensors.cuh"

// I is an integer type that holds the width. The body starts at a multiple of ALIGNMENT bytes.
template <class I, int ALIGNMENT = 16> struct Segments {
  static constexpr int MAX_EDGE = RAGGED ? (ALIGNMENT / 16 + 1) * VEC - 2 : 0;
  I head, body, width;

  template <class T> Segments(const T* start, I width)
      : head(RAGGED ? min(I(-u32(u64(start)) % ALIGNMENT / sizeof(T)), width) : 0), body((width - head) & -VEC), width(width) {}

  template <class S> Row<S> body_of(const Row<S>& row) const { return {row.start + head * (S::vectorized ? 1 : row.step), row.step}; }
  Column edge(int i) const { return {i < head ? i : body + i, body + i < width}; }
};
