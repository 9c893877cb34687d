// What the kernels of token_logprobs share. A block holds one token's logits for one slice of a chunk's classes.
//
// Constants: T, the logits' type; VANISHING, from problems/loss.py; and those of scaling.cuh and row_threads.cuh.
#pragma once
#include "row_threads.cuh"
#include "scaling.cuh"

constexpr int SLICE = VECS_PER_THREAD * RowThreads::SPAN;
enum { LOGPROB, ENTROPY, LOG_SUM, ROW_MAX };  // the order of the stats, and of the gradients of the first three

struct Chunk {
  T* logits;  // a row is padded to whole vectors
  const i64* labels;
  i64 tokens, width, pitch, first_class;
  FastDivmod slices;
  Scaling scaling;
};

// This block's slice. Making it waits for the previous kernel, and loads the thread's vectors.
struct Slice {
  i64 token = blockIdx.x, index, first_class;
  int width;
  Row<OperandType<T, true>> logits;
  Vec<T, VEC> vecs[VECS_PER_THREAD];

  Slice(const Chunk& chunk, RowThreads& threads)
      : index(chunk.slices.divmod(token)),
        first_class(chunk.first_class + index * SLICE),
        width(min(chunk.width - index * SLICE, i64(SLICE))),
        logits{chunk.logits + token * chunk.pitch + index * SLICE, 1} {
    pdl_wait_rows(logits);
    threads.begin(width, [&] { threads.each([&](int u, Column at) { vecs[u] = logits.load(at); }); });
  }
};
