#!/usr/bin/env bash
# Runs the kernels' tests under NVIDIA's compute-sanitizer: tests/sanitize.sh memcheck|racecheck [PYTEST OPTIONS]
# ONLY narrows them, in the words of pytest's -k.
set -euo pipefail
cd "$(dirname "$0")/.."

kernels='^(assert_|attention_|column_sums|copy_bias|experts_|linear_|logit_gradients|loss_|matmul|merge_splits|norm|packed_'
kernels+='|dequantize|paged_|pointwise|quantize|rotary|route_|row_losses|sample|softmax_|sum_columns|total_loss|varlen_|write_'
kernels+='|logprobs_|slice_|triangle_|project|position_sums|sort_pairs|sum_by_token|gate_backward|(matrix|bias|weight)_gradients)'
tests='(values or -writes- or views or strided_gradients or empty or generated or against_a_cpu or chunks_of) and not torch'
# racecheck aborts inside cuBLAS's half-precision kernels, which these cells call or use as their reference.
with_cublas='linear or logprobs or moe_experts or triangle or (matmul and (float16 or generated))'
[ "$1" = memcheck ] || tests+=" and not ($with_cublas)"
# With torch's caching allocator, a stray access would land in memory that the process owns.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
sanitized=(compute-sanitizer --tool "$1" --target-processes all --error-exitcode 1 --kernel-name "regex=$kernels" python)
"${sanitized[@]}" -m pytest tests/test_matrix.py tests/test_matmul.py tests/test_varlen.py \
  -k "($tests) and (${ONLY:-test})" "${@:2}"
if [ "$1" = memcheck ] && [ -z "${ONLY:-}" ]; then
  for backend in cuda triton; do "${sanitized[@]}" tests/wild_indices.py "$backend"; done
fi
