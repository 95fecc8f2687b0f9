// From a checkpoint's numbers to the arena's.
#pragma once

#include "layout.h"

namespace greenroom {

int64_t matrix_bytes(Precision precision, int outputs, int inputs);  // With its padding.

// Writes `outputs` rows of a row-major matrix into `target`, from its output `first_output` on.
void pack_matrix(const void* source, Precision precision, int outputs, const Matrix& target, int first_output);

void widen_vector(const void* source, Precision precision, int64_t count, float* target);

}  // namespace greenroom
