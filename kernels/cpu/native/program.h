// A forward pass, recorded once and replayed for every step.
#pragma once

#include <functional>
#include <map>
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

// Programs that report to one counter run in turn, as a model and its drafter do. With a pool each, one's threads
// would spin while the other's worked.
struct Crew {
  Crew(int threads, uint64_t* progress) : pool(threads, progress) {}

  // Needs the GIL.
  static std::shared_ptr<Crew> shared(int threads, uint64_t* progress) {
    static std::map<std::pair<uint64_t*, int>, std::weak_ptr<Crew>> crews;
    std::erase_if(crews, [](const auto& entry) { return entry.second.expired(); });
    auto crew = crews[{progress, threads}].lock();
    if (!crew) crews[{progress, threads}] = crew = std::make_shared<Crew>(threads, progress);
    return crew;
  }

  Pool pool;
  std::mutex in_use;  // A run doesn't hold the GIL.
};

class Program {
 public:
  Program(const std::string& path, int threads, uint64_t* progress)
      : path_(path), crew_(Crew::shared(threads, progress)) {
    require_runnable(path);
  }

  template <class Operation>
  void append(const Operation& operation) {
    const std::lock_guard lock(crew_->in_use);
    operations_.push_back(std::bind_front(find_kernel<Operation>(path_), operation));
  }

  std::vector<Outcome> run(const std::vector<Chunk>& chunks) {
    const std::lock_guard lock(crew_->in_use);
    Step step(chunks);
    for (const auto& operation : operations_) operation(step, crew_->pool);
    return std::move(step.outcomes);
  }

  size_t size() const { return operations_.size(); }

  void run_some(OpenStep& open, size_t first, size_t end) {
    const std::lock_guard lock(crew_->in_use);
    for (size_t index = first; index < end; index++) operations_.at(index)(open.step, crew_->pool);
  }

 private:
  std::string path_;
  std::shared_ptr<Crew> crew_;
  std::vector<std::function<void(Step&, Pool&)>> operations_;
};

}  // namespace greenroom
