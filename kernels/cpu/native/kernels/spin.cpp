// The path's fastest multiply-add and nothing else, for Probe to time.
#include "probe.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

template <class Vector>
Floats fastest_multiply_add(Vector factor, Floats sum) {
  if constexpr (kHasPairDot) return pair_dot(factor, factor, sum);
  return multiply_add((Floats)factor, (Floats)factor, sum);
}

}  // namespace

template <>
void run(const Spin& op, Step&, Pool&) {
  constexpr int64_t kRounds = 200'000;
  Floats sums[kAccumulators];
  UNROLLED for (int i = 0; i < kAccumulators; i++) sums[i] = broadcast(i);  // Equal sums would be computed once.
  const volatile float factor = 0x1.00008p-10f;
  const Words factors = (Words)broadcast(factor);
  for (int64_t round = 0; round < kRounds; round++) {
    UNROLLED for (Floats& sum : sums) sum = fastest_multiply_add(factors, sum);
  }
  UNROLLED for (const Floats& sum : sums) [[maybe_unused]] const volatile Floats kept = sum;
  *op.flops += kRounds * kAccumulators * kLanes * (kHasPairDot ? 4 : 2);
}

}  // namespace greenroom::KERNEL_PATH
