#include "operations/adapters.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "binding.h"
#include "pack.h"

namespace greenroom {

Adapter::Adapter(Precision precision, std::vector<Patch> patches) : precision_(precision), patches_(std::move(patches)) {
  const auto factor_bytes = [&](int outputs, int inputs) {
    const int64_t lines = precision == Precision::kBFloat16 ? panel_lines<BFloat16>(inputs) : panel_lines<float>(inputs);
    return ceil_div(outputs, kPanelOutputs) * lines * kLineBytes;
  };
  for (const Patch& patch : patches_) {
    size_bytes_ += factor_bytes(patch.rank, patch.inputs) + factor_bytes(patch.outputs, patch.rank);
  }
  memory_ = std::make_unique<Mapping>(size_bytes_);
  std::byte* next = memory_->data();
  const auto pack = [&](const void*& factor, int outputs, int inputs) {
    pack_matrix(factor, Precision::kFloat32, outputs, {next, precision, outputs, inputs}, 0);
    factor = next;
    next += factor_bytes(outputs, inputs);
  };
  // In the order that they are read, so that the prefetch that runs past one factor fetches the next.
  for (auto first = patches_.begin(), end = first; first != patches_.end(); first = end) {
    end = std::find_if(first, patches_.end(), [&](const Patch& patch) { return patch.matrix != first->matrix; });
    for (Patch& patch : std::span(first, end)) pack(patch.down, patch.rank, patch.inputs);
    for (Patch& patch : std::span(first, end)) pack(patch.up, patch.outputs, patch.rank);
  }
}

std::span<const Patch> Adapter::patches_of(const void* matrix, int first_output, int outputs) const {
  const auto from = [&](int output) {
    return std::partition_point(patches_.begin(), patches_.end(), [&](const Patch& patch) {
      return patch.matrix == matrix ? patch.first_output < output : std::less()(patch.matrix, matrix);
    });
  };
  return {from(first_output), from(first_output + outputs)};
}

static const Topic adapters([](nb::module_& module, nb::class_<Program>&) {
  bind_struct<Patch, Address, int, int, int, int, float, Address, Address>(module, "Patch");
  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<Precision, std::vector<Patch>>(), nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("size_bytes", &Adapter::size_bytes);
});

}  // namespace greenroom
