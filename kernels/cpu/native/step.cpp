#include "step.h"

#include <algorithm>

namespace greenroom {

Step::Step(const std::vector<Chunk>& chunks) {
  for (const Chunk& chunk : chunks) {
    const int rows = chunk.tokens.size();
    for (int i = 0; i < rows; i++) tokens.push_back({chunk.tokens[i], chunk.start + i, &chunk});
  }
  for (size_t row = 0; row < tokens.size(); row++) {
    if (tokens[row].is_sampled() || tokens[row].has_target()) sampled_rows.push_back(row);
  }
  outcomes.resize(sampled_rows.size());
  if (std::ranges::any_of(chunks, [](const Chunk& chunk) { return chunk.adapter != nullptr; })) {
    for (const Token& token : tokens) token_adapters.push_back(token.chunk->adapter);
    for (const int row : sampled_rows) sample_adapters.push_back(token_adapters[row]);
  }
}

}  // namespace greenroom
