// A forward pass, recorded once and replayed for every step.
#pragma once

#include <functional>
#include <mutex>

#include "paths.h"

namespace greenroom {

// A step that outlasts one call, for a program that is run a few operations at a time.
struct OpenStep {
  explicit OpenStep(std::vector<Chunk> given) : chunks(std::move(given)), step(chunks) {}
  OpenStep(const OpenStep&) = delete;

  const std::vector<Chunk> chunks;
  Step step;
};

class Program {
 public:
  Program(const std::string& path, int threads, uint64_t* progress)
      : path_(path), pool_(threads, progress) {
    require_runnable(path);
  }

  template <class Operation>
  void append(const Operation& operation) {
    const std::lock_guard lock(in_use_);
    operations_.push_back(std::bind_front(find_kernel<Operation>(path_), operation));
  }

  std::vector<Outcome> run(const std::vector<Chunk>& chunks) {
    const std::lock_guard lock(in_use_);
    Step step(chunks);
    for (const auto& operation : operations_) operation(step, pool_);
    return std::move(step.outcomes);
  }

  size_t size() const { return operations_.size(); }

  void run_some(OpenStep& open, size_t first, size_t end) {
    const std::lock_guard lock(in_use_);
    for (size_t index = first; index < end; index++) operations_.at(index)(open.step, pool_);
  }

 private:
  std::string path_;
  Pool pool_;
  std::vector<std::function<void(Step&, Pool&)>> operations_;
  std::mutex in_use_;  // A run doesn't hold the GIL.
};

}  // namespace greenroom
