// What the kernels of a mixture of experts share: the routing, and its sorted form.
//
// A *pair* is one of a token's choices: pair t · TOP_K + k is `experts[t, k]`. Its *place* is its number after a sort
// by expert, or without one its own number. The workspaces between the two layers have a row for each place, so that the
// TMA can copy them. The pre-activation, and the rows that a token sums, go by pair. A pair without an expert has no place,
// and its rows are never written.
//
// Constants: T; TOP_K; Index and Weight, the types of `experts` and `weights`.
#pragma once
#include "vectors.cuh"

constexpr int NO_EXPERT = -1;

struct Routing {
  const Index* experts;
  const Weight* weights;
  i64 experts_strides[2], weights_strides[2], pairs, expert_count;

  int expert(u32 pair, bool exists = true) const {
    const i64 index = Vector<OperandType<Index, true>>{experts, 1}.index(offset(pair, experts_strides), exists);
    return exists && u64(index) < expert_count ? index : NO_EXPERT;
  }
  float weight(u32 pair, bool exists = true) const { return load<1, true>(weights, offset(pair, weights_strides), 1, exists)[0]; }

 private:
  static i64 offset(u32 pair, const i64 (&strides)[2]) { return pair / TOP_K * strides[0] + pair % TOP_K * strides[1]; }
};

// A matrix with a row for each token, or else for each place.
template <bool BY_TOKEN> struct Rows {
  const T* data;
  i64 stride;

  const T* of(u32 pair, u32 place) const { return data + (BY_TOKEN ? pair / TOP_K : place) * stride; }
};

// A vector for each expert. One that is not PRESENT reads as -0, because the compiler can drop `x + -0.f`.
template <bool PRESENT> struct Biases {
  const T* data;
  i64 strides[2];

  float at(int expert, int index, bool exists = true) const {
    return PRESENT ? load<1, false>(data + expert * strides[0], index, strides[1], exists)[0] : -0.f;
  }
};

// Some of an expert's pairs, which one block multiplies with some of its matrix. `index` counts the expert's tiles.
struct alignas(16) PairTile {
  int expert, index, first_place, places;  // the places are all the expert's
};

// What experts_sort.cu writes. Expert e has the pairs `order[starts[e] .. starts[e + 1])`, in rising order.
struct SortedPairs {
  static constexpr int PRODUCTS = 4, MAPS = 3;
  struct Header {
    TensorMap maps[MAPS];  // of `gate_up`, of `down`, and of the workspace that a product reads
    u32 tile_count;
    u32 taken[PRODUCTS];  // for each product of the call, the work that its blocks have taken so far
  };
  int *order, *starts;
  PairTile* tiles;
  Header* header;
};
