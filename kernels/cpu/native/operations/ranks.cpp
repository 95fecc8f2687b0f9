#include "operations/ranks.h"

#include "binding.h"

namespace greenroom {

static const Topic ranks([](nb::module_&, nb::class_<Program>& program) {
  bind_operation<EmbedOwn, Matrix, int, float, Activations>(program, "embed_own");
  bind_operation<ComputeLogits, int, Activations, Matrix, Address, Activations>(program, "compute_logits");
  bind_operation<PickTokens, int, Activations, float>(program, "pick_tokens");
  bind_operation<ProjectChoices, Rows, Address, Activations, Choices, Projections, bool, Gating, bool, Activations,
                 Activations>(program, "project_choices");
});

}  // namespace greenroom
