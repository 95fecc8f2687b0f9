// The threads that share an operation's tiles, and their scratch memory.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "mapping.h"

namespace greenroom {

// A number that threads can wait on. They spin briefly, since the next operation is usually microseconds away, and
// then sleep, so that an idle pool uses no CPU and a descheduled thread can have the waiter's core.
class alignas(64) Signal {
 public:
  uint32_t value() const { return value_.load(); }
  void raise();
  void wait_while(uint32_t seen, bool may_spin);

 private:
  std::atomic<uint32_t> value_ = 0, sleepers_ = 0;
};

// The pools of other processes that compute on the same cores: a server's other models. All count their work in one
// shared number, in the file that GREENROOM_CROWD names. A pool that sees it move by another's hand stops spinning
// for a while, since a spin then takes a core from real work. Nothing is held, so a process may die at any time.
class Crowd {
 public:
  Crowd();
  Crowd(const Crowd&) = delete;
  ~Crowd();

  void note_work();  // For the pool's caller only.
  bool is_busy() const { return busy_.load(std::memory_order_relaxed); }

 private:
  uint64_t* count_ = nullptr;  // Null where there are no others.
  uint64_t left_at_ = 0;
  std::chrono::steady_clock::time_point busy_until_;
  std::atomic<bool> busy_ = false;
};

// Each thread starts on its own share of the tiles, so that it reads weights as one stream, and then takes what the
// others have left. The caller waits for tiles and never for threads: a descheduled one holds up one tile only.
class Pool {
 public:
  // `threads` counts the caller. `progress` goes up as tiles are done.
  Pool(int threads, uint64_t* progress);
  ~Pool();

  int threads() const { return shares_.size(); }

  // Calls work(tile, thread) once for each tile. It must not throw.
  template <class Work>
  void for_each(int tiles, const Work& work) {
    run(tiles, &work, [](const void* work, int tile, int thread) { (*static_cast<const Work*>(work))(tile, thread); });
  }

  // Aligned memory with any contents, valid until the next call. Only what is touched is committed.
  template <class T>
  T* scratch(size_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

 private:
  using Call = void (*)(const void* work, int tile, int thread);

  struct alignas(8) Range {
    int32_t begin, end;
  };

  struct alignas(64) Share {
    std::atomic<Range> left;
  };

  void run(int tiles, const void* work, Call call);
  void serve(int thread);
  void take_tiles(int thread);
  int claim(int owner, bool from_front);
  void note_progress();
  void stop();
  void* scratch_bytes(size_t bytes);

  // A thread reads these only once it has claimed a tile, so one that comes late can't see a finished job's.
  const void* work_ = nullptr;
  Call call_ = nullptr;

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::unique_ptr<Mapping> scratch_;
  uint64_t* progress_;
  Crowd crowd_;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> unfinished_tiles_ = 0;
  Signal started_, finished_;
};

}  // namespace greenroom
