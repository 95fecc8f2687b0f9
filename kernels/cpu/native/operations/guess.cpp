#include "operations/guess.h"

#include "binding.h"

namespace greenroom {

static const Topic guess([](nb::module_&, nb::class_<Program>& program) {
  bind_operation<Guess, Activations, Matrix, Address, Activations>(program, "guess");
});

}  // namespace greenroom
