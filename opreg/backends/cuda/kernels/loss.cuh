// What the kernels of cross-entropy share: the operands and the options.
//
// Constants: the operands Logits, Labels and ClassWeight; SMOOTHED, for label smoothing; and those of scaling.cuh and
// segments.cuh.
#pragma once
#include "scaling.cuh"
#include "segments.cuh"
#include "vectors.cuh"

using T = Logits::type;

// The layout of ROW_STATS also places the losses.
enum { LOGITS, RESULT, LABELS, GRAD, ROW_STATS, OPERANDS };
enum { ROW_MAX, LOG_SUM, MASS, LABEL_SLOPE };  // its planes, which problems/loss.py describes

struct Options {
  i64 ignore_index;
  Vector<ClassWeight> class_weight;
  Scaling scaling;
  float smoothing, z_loss;

  // A class's weight in the smoothed part of the target. Without smoothing, nothing is loaded.
  float smoothing_weight(i64 column) const { return SMOOTHED ? class_weight.number(column, 1.f) : 0.f; }
};
