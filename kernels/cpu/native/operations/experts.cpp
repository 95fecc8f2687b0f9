#include "operations/experts.h"

#include "binding.h"

namespace greenroom {

static const Topic experts([](nb::module_& module, nb::class_<Program>& program) {
  module.attr("WAVE_VISITS") = MixExperts::kWaveVisits;
  bind_struct<Routing, int, bool, bool, float, int, int, int>(module, "Routing");
  bind_struct<Choices, Address, Address, int, int>(module, "Choices");
  bind_struct<Projections, Matrix, int64_t, Address>(module, "Projections");
  bind_struct<Gating, Activation, float, float>(module, "Gating");
  bind_operation<Route, Rows, Activations, Routing, Address, Address, Choices>(program, "route");
  bind_operation<MixExperts, Rows, Activations, Choices, Projections, Projections, Gating, bool, bool, Activations,
                 Activations, Activations>(program, "mix_experts");
});

}  // namespace greenroom
