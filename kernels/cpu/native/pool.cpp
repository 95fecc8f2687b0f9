#include "pool.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <cstdlib>

namespace greenroom {
namespace {

constexpr std::chrono::microseconds kSpinTime{200};  // Longer than most tiles, shorter than any step.
constexpr std::chrono::milliseconds kCrowdTime{20};  // Longer than a busy process waits for its turn on a core.

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Signal::raise() {
  value_++;
  if (sleepers_ > 0) syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

void Signal::wait_while(uint32_t seen, bool may_spin) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (value_ == seen) {
    if (may_spin && std::chrono::steady_clock::now() < deadline) {
      relax();
    } else {
      sleepers_++;
      syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
      sleepers_--;
    }
  }
}

Crowd::Crowd() {
  const char* path = std::getenv("GREENROOM_CROWD");
  const int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
  if (fd < 0) return;
  void* shared = mmap(nullptr, 2 * sizeof *count_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  if (shared != MAP_FAILED) count_ = static_cast<uint64_t*>(shared);
}

Crowd::~Crowd() {
  if (count_) munmap(count_, 2 * sizeof *count_);
}

void Crowd::note_work() {
  if (!count_) return;
  // The supervisor sets the file's second number while there are more threads than cores.
  if (!__atomic_load_n(count_ + 1, __ATOMIC_RELAXED)) {
    if (is_busy()) busy_.store(false, std::memory_order_relaxed);
    return;
  }
  const uint64_t found = __atomic_fetch_add(count_, 1, __ATOMIC_RELAXED);
  if (found != left_at_) {
    busy_until_ = std::chrono::steady_clock::now() + kCrowdTime;
    busy_.store(true, std::memory_order_relaxed);
  } else if (is_busy() && std::chrono::steady_clock::now() > busy_until_) {
    busy_.store(false, std::memory_order_relaxed);
  }
  left_at_ = found + 1;
}

Pool::Pool(int threads, uint64_t* progress) : shares_(threads), progress_(progress) {
  try {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  started_.raise();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(int tiles, const void* work, Call call) {
  if (tiles == 1) {
    call(work, 0, 0);
  } else if (tiles > 1) {
    work_ = work;
    call_ = call;
    unfinished_tiles_ = tiles;
    const uint32_t finished = finished_.value();
    const auto boundary = [&](int64_t thread) { return static_cast<int32_t>(tiles * thread / threads()); };
    for (int thread = 0; thread < threads(); thread++) shares_[thread].left = {boundary(thread), boundary(thread + 1)};
    started_.raise();
    take_tiles(0);
    finished_.wait_while(finished, !crowd_.is_busy());
  }
  note_progress();
}

void Pool::serve(int thread) {
  for (uint32_t seen = started_.value(); !stopping_; seen = started_.value()) {
    take_tiles(thread);
    started_.wait_while(seen, !crowd_.is_busy());
  }
}

void Pool::take_tiles(int thread) {
  int done = 0;
  for (int distance = 0; distance < threads(); distance++) {
    for (int tile; (tile = claim((thread + distance) % threads(), distance == 0)) >= 0; done++) {
      call_(work_, tile, thread);
      if (thread == 0) note_progress();
    }
  }
  if (done > 0 && unfinished_tiles_.fetch_sub(done) == done) finished_.raise();
}

// Returns -1 if the share is used up. Others take from its back, which leaves the owner's stream unbroken.
int Pool::claim(int owner, bool from_front) {
  std::atomic<Range>& left = shares_[owner].left;
  for (Range range = left; range.begin < range.end;) {
    const Range rest = from_front ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
    if (left.compare_exchange_weak(range, rest)) return from_front ? range.begin : rest.end;
  }
  return -1;
}

void Pool::note_progress() {
  __atomic_fetch_add(progress_, 1, __ATOMIC_RELAXED);
  crowd_.note_work();
}

void* Pool::scratch_bytes(size_t bytes) {
  if (!scratch_ || scratch_->bytes() < bytes) scratch_ = std::make_unique<Mapping>(2 * bytes);
  return scratch_->data();
}

}  // namespace greenroom
