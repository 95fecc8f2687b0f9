// A forward pass, recorded once and replayed for every step.
#pragma once

#include <mutex>
#include <stdexcept>

#include "paths.h"

namespace greenroom {

class Program {
 public:
  Program(const std::string& path, int threads, uint64_t* progress) : launch_(find(path)), pool_(threads, progress) {}

  void append(const Operation& operation) {
    const std::lock_guard lock(in_use_);
    operations_.push_back(operation);
  }

  std::vector<Pick> run(const std::vector<Chunk>& chunks) {
    const std::lock_guard lock(in_use_);
    Step step(chunks);
    for (const Operation& operation : operations_) launch_(operation, step, pool_);
    return std::move(step.picks);
  }

 private:
  static Launch* find(const std::string& name) {
    for (const KernelPath& path : runnable_paths()) {
      if (path.name == name) return path.launch;
    }
    throw std::invalid_argument("this machine can't run the kernel path " + name);
  }

  Launch* launch_;
  Pool pool_;
  std::vector<Operation> operations_;
  std::mutex in_use_;  // A run doesn't hold the GIL.
};

}  // namespace greenroom
