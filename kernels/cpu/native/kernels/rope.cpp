// Rotary position embedding, and the write to the KV cache that follows it.
#include <cmath>

#include "kernels.h"

namespace greenroom::KERNEL_PATH {
namespace {

// Turns dimension i of each head with dimension i + half. `angles` holds the cosines and then the sines.
void rotate(float* heads, int width, const float* angles, int half) {
  for (float* head = heads; head < heads + width; head += 2 * half) {
    for (int i = 0; i < half; i += kLanes) {
      const int left = half - i;
      const Floats cos = load_up_to(left, angles + i), sin = load_up_to(left, angles + half + i);
      const Floats first = load_up_to(left, head + i), second = load_up_to(left, head + half + i);
      store_up_to(left, head + i, first * cos - second * sin);
      store_up_to(left, head + half + i, second * cos + first * sin);
    }
  }
}

template <class T>
void store_token(const KVPages& cache, const Step::Token& token, const float* keys, const float* values) {
  const int page = token.chunk->page_tables[cache.group][token.position / kPageTokens];
  const int slot = token.position % kPageTokens, head_dim = cache.head_dim;
  for (int head = 0; head < cache.heads; head++, keys += head_dim, values += head_dim) {
    T* value_row = cache.values<T>(page, head) + slot * head_dim;
    for (int dim = 0; dim < head_dim; dim++) value_row[dim] = T(values[dim]);
    T* key_word = cache.keys<T>(page, head) + slot * kLineInputs<T>;
    for (int dim = 0; dim < head_dim; dim += kLineInputs<T>, key_word += kLineElements<T>) {
      for (int i = 0; i < kLineInputs<T>; i++) key_word[i] = T(keys[dim + i]);
    }
  }
}

}  // namespace

void run(const RopeAngles& op, Step& step, Pool& pool) {
  const int half = op.out.width / 2;
  for_each_row(pool, step.count(Rows::kTokens), [&](int row) {
    for (int i = 0; i < half; i++) {
      // The product is rounded to float32, as in training. Double precision after it hides how C libraries differ.
      const double angle = static_cast<float>(step.tokens[row].position) * op.frequencies[i];
      op.out[row][i] = std::cos(angle);
      op.out[row][half + i] = std::sin(angle);
    }
  });
}

void run(const RopeAndStore& op, Step& step, Pool& pool) {
  with_stored_type(op.cache.precision, [&]<class T>() {
    for_each_row(pool, step.count(Rows::kTokens), [&](int row) {
      rotate(op.queries[row], op.queries.width, op.angles[row], op.cache.head_dim / 2);
      rotate(op.keys[row], op.keys.width, op.angles[row], op.cache.head_dim / 2);
      store_token<T>(op.cache, step.tokens[row], op.keys[row], op.values[row]);
    });
  });
}

}  // namespace greenroom::KERNEL_PATH
