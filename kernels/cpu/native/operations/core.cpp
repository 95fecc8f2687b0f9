#include "operations/core.h"

#include "binding.h"

namespace greenroom {

static const Topic core([](nb::module_& module, nb::class_<Program>& program) {
  module.attr("SLICE_ROWS") = Sample::kSliceRows;
  nb::enum_<Activation>(module, "Activation")
      .value("SILU", Activation::kSilu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("GELU", Activation::kGelu)
      .value("RELU", Activation::kRelu)
      .value("RELU2", Activation::kRelu2)
      .value("SIGMOID", Activation::kSigmoid);
  bind_operation<Embed, Matrix, bool, float, Activations>(program, "embed");
  bind_operation<Matmul, Rows, Activations, Matrix, Address, bool, Activations>(program, "matmul");
  bind_operation<Norm, Rows, Activations, int, bool, float, Address, Address, int, bool, Activations>(program, "norm");
  bind_operation<Activate, Rows, Activations, Activation, Activations, Activations>(program, "activate");
  bind_operation<Combine, Rows, Activations, Activations, bool, Activations>(program, "combine");
  bind_operation<PositionScales, int, double, Activations>(program, "position_scales");
  bind_operation<RopeAngles, Address, int, float, Activations>(program, "rope_angles");
  bind_operation<Rope, Activations, Activations, int>(program, "rope");
  bind_operation<RopeAndStore, Activations, Activations, Activations, Activations, KVPages>(program, "rope_and_store");
  bind_operation<Attend, Activations, KVPages, float, float, Address, Activations>(program, "attend");
  bind_operation<KeepSampled, Activations, Activations>(program, "keep_sampled");
  bind_operation<Sample, Activations, Matrix, Address, float, Activations>(program, "sample");
});

}  // namespace greenroom
