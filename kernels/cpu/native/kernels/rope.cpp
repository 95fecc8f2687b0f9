// Rotary position embedding, and the write to the KV cache that follows it.
#include <cmath>

#include "coded_pages.h"
#include "kernels.h"

namespace greenroom::KERNEL_PATH {
namespace {

// Turns dimension i of each head with dimension i + half. A row of angles holds the cosines and then the sines.
void rotate(const Rope& op, int row) {
  const int half = op.angles.width / 2, head_dim = op.head_dim;
  if (half == 0) return;
  const float *angles = op.angles[row], *end = op.x[row] + op.x.width;
  for (float* head = op.x[row]; head < end; head += head_dim) {
    for (int i = 0; i < half; i += kLanes) {
      const int left = half - i;
      const Floats cos = load_up_to(left, angles + i), sin = load_up_to(left, angles + half + i);
      const Floats first = load_up_to(left, head + i), second = load_up_to(left, head + half + i);
      store_up_to(left, head + i, first * cos - second * sin);
      store_up_to(left, head + half + i, second * cos + first * sin);
    }
  }
}

// One head of one token, and where it goes.
struct Entry {
  int page, slot, head;
  const float *key, *value;
};

template <class T>
void store_plain(const KVPages& cache, const Entry entry) {
  constexpr int kInputs = kLineInputs<T>;
  const auto [page, slot, head, key, value] = entry;
  const int head_dim = cache.head_dim;
  T* value_row = cache.values<T>(page, head) + slot / kInputs * kInputs * head_dim + slot % kInputs;
  for (int dim = 0; dim < head_dim; dim++) value_row[dim * kInputs] = T(value[dim]);
  T* key_word = cache.keys<T>(page, head) + slot * kInputs;
  for (int dim = 0; dim < head_dim; dim += kInputs, key_word += kLineElements<T>) {
    for (int i = 0; i < kInputs; i++) key_word[i] = T(key[dim + i]);
  }
}

template <class Codes>
void store_codes(const KVPages& cache, const Entry entry, float* mixed_key) {
  const CodedHead<Codes> coded(cache, entry.page, entry.head);
  mix_dims(entry.key, cache.head_dim, 1, mixed_key);
  coded.keys.write(entry.slot, mixed_key);
  coded.values.write(entry.slot, entry.value);
}

}  // namespace

template <>
void run(const RopeAngles& op, Step& step, Pool& pool) {
  const int half = op.out.width / 2;
  for_each_row(pool, step.count(Rows::kTokens), [&](int row) {
    const Step::Token& token = step.tokens[row];
    const float* frequencies = op.frequencies + std::clamp(token.chunk->regime, 0, op.regimes - 1) * half;
    for (int i = 0; i < half; i++) {
      // The product is rounded to float32, as in training. Double precision after it hides how C libraries differ.
      const double angle = static_cast<float>(token.position) * frequencies[i];
      op.out[row][i] = float(std::cos(angle)) * op.scale;
      op.out[row][half + i] = float(std::sin(angle)) * op.scale;
    }
  });
}

template <>
void run(const Rope& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(Rows::kTokens), [&](int row) { rotate(op, row); });
}

template <>
void run(const RopeAndStore& op, Step& step, Pool& pool) {
  const KVPages& cache = op.cache;
  const int rows = step.count(Rows::kTokens);
  // A token has a word in each line of a head's keys, so a tile's tokens go in together while those lines are at hand.
  const int tile_rows = std::clamp(rows / (4 * pool.threads()), kFewRows, kPageTokens);
  const auto for_each_entry = [&](auto store) {
    for_each_tile(pool, rows, tile_rows, [&](int first, int end) {
      int pages[kPageTokens], slots[kPageTokens];
      for (int row = first; row < end; row++) {
        rotate({op.queries, op.angles, cache.head_dim}, row);
        rotate({op.keys, op.angles, cache.head_dim}, row);
        const Step::Token& token = step.tokens[row];
        pages[row - first] = token.chunk->page_tables[cache.group][token.position / kPageTokens];
        slots[row - first] = token.position % kPageTokens;
      }
      for (int head = 0, column = 0; head < cache.heads; head++, column += cache.head_dim) {
        for (int row = first; row < end; row++) {
          store(row, {pages[row - first], slots[row - first], head, op.keys[row] + column, op.values[row] + column});
        }
      }
    });
  };
  if (cache.coding == KVCoding::kNone) {
    return with_stored_type(cache.precision, [&]<class T>() {
      for_each_entry([&](int, Entry entry) { store_plain<T>(cache, entry); });
    });
  }
  const Activations mixed_keys{pool.scratch<float>(rows * cache.head_dim), cache.head_dim, cache.head_dim};
  with_codes(cache.coding, [&]<class Codes>() {
    for_each_entry([&](int row, Entry entry) { store_codes<Codes>(cache, entry, mixed_keys[row]); });
  });
}

}  // namespace greenroom::KERNEL_PATH
