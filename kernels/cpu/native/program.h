// A forward pass, recorded once and replayed for every step.
#pragma once

#include <mutex>

#include "paths.h"

namespace greenroom {

class Program {
 public:
  Program(const std::string& path, int threads, uint64_t* progress)
      : path_(find_path(path)), pool_(threads, progress) {}

  void append(const Operation& operation) {
    const std::lock_guard lock(in_use_);
    operations_.push_back(operation);
  }

  std::vector<Outcome> run(const std::vector<Chunk>& chunks) {
    const std::lock_guard lock(in_use_);
    Step step(chunks);
    for (const Operation& operation : operations_) path_.launch(operation, step, pool_);
    return std::move(step.outcomes);
  }

 private:
  KernelPath path_;
  Pool pool_;
  std::vector<Operation> operations_;
  std::mutex in_use_;  // A run doesn't hold the GIL.
};

}  // namespace greenroom
