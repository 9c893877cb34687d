#!/usr/bin/env bash
# Runs the kernels' tests under NVIDIA's compute-sanitizer: tests/sanitize.sh memcheck|racecheck [PYTEST OPTIONS]
set -euo pipefail
cd "$(dirname "$0")/.."

kernels='^(attention_|column_sums|copy_bias|logit_gradients|matmul|norm|pointwise|rotary|row_losses|softmax_|sum_columns|total_loss)'
# linear_cross_entropy has no kernels of its own, and racecheck aborts in its torch reference.
tests='(values or -writes- or views or strided_gradients or empty or any_layout) and not torch and not linear_'
# With torch's caching allocator, a stray access would land in memory that the process owns.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --target-processes all --error-exitcode 1 \
  --kernel-name "regex=$kernels" python -m pytest tests/test_matrix.py tests/test_properties.py -k "$tests" "${@:2}"
