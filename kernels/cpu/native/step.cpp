#include "step.h"

#include <algorithm>

namespace greenroom {

Step::Step(const std::vector<Chunk>& chunks) {
  for (const Chunk& chunk : chunks) {
    const int first_row = tokens.size(), rows = chunk.tokens.size();
    for (int i = 0; i < rows; i++) tokens.push_back({chunk.tokens[i], chunk.start + i, &chunk});
    for (int i = 0; i < rows; i += kMaxRunRows) runs.push_back({first_row + i, std::min(kMaxRunRows, rows - i)});
    if (chunk.sampling) sampled_rows.push_back(first_row + rows - 1);
  }
  picks.resize(sampled_rows.size());
}

}  // namespace greenroom
