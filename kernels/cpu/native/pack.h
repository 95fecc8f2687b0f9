// From a checkpoint's numbers to the arena's.
#pragma once

#include "layout.h"

namespace greenroom {

int64_t matrix_bytes(Precision precision, int outputs, int inputs);  // With its padding.

// Writes `outputs` rows of a row-major matrix into `target`, from its output `first_output` on.
void pack_matrix(const void* source, Precision precision, int outputs, const Matrix& target, int first_output);

// Rows as kernels/operations/codes.py has them, but with float32 zeros. What a matrix lacks is null.
struct CodedRows {
  int count;
  const uint8_t* codes;
  const float *scales, *zeros, *row_scales;
};

int64_t coded_bytes(const Matrix& matrix);
void pack_coded(const CodedRows& rows, const Matrix& target, int first_output);
void pack_order(const int32_t* order, const Matrix& target);

void widen_vector(const void* source, Precision precision, int64_t count, float* target);

}  // namespace greenroom
