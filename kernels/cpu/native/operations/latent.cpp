#include "operations/latent.h"

#include "binding.h"

namespace greenroom {

static const Topic latent([](nb::module_& module, nb::class_<Program>& program) {
  bind_struct<LatentPages, Address, Precision, KVCoding, int64_t, int, int, int>(module, "LatentPages");
  bind_operation<ProjectHeads, Rows, Activations, Matrix, int64_t, Activations>(program, "project_heads");
  bind_operation<StoreLatents, Activations, Activations, LatentPages>(program, "store_latents");
  bind_operation<AttendLatents, Activations, Activations, LatentPages, float, Activations>(program, "attend_latents");
});

}  // namespace greenroom
