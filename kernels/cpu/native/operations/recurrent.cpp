#include "operations/recurrent.h"

#include "binding.h"

namespace greenroom {

static const Topic recurrent([](nb::module_& module, nb::class_<Program>& program) {
  using A = Activations;
  bind_struct<StateSlots, Address, int64_t, int64_t, int>(module, "StateSlots");
  bind_struct<HeadScan, A, A, A, A, Address, Address, int, StateSlots, A>(module, "HeadScan");
  bind_operation<Convolve, A, Address, Address, StateSlots, A>(program, "convolve");
  bind_operation<SelectiveScan, A, A, A, A, Address, Address, StateSlots, A>(program, "selective_scan");
  bind_operation<GroupedScan, HeadScan, Address, float, float>(program, "grouped_scan");
  bind_operation<DeltaRule, HeadScan, A>(program, "delta_rule");
});

}  // namespace greenroom
