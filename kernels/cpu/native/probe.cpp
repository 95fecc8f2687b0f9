#include "probe.h"

#include <cstring>

#include "layout.h"

namespace greenroom {
namespace {

constexpr size_t kMemoryBytes = 1 << 30;  // Far more than any cache.
constexpr size_t kTileBytes = 4 << 20;
constexpr int kStreams = 4;
constexpr int kLookAheadBytes = 768;

}  // namespace

Probe::Probe(const std::string& path, int threads)
    : spin_(find_kernel<Spin>(path)), pool_(threads, &progress_), memory_(kMemoryBytes) {
  std::memset(memory_.data(), 1, kMemoryBytes);
}

double Probe::read_memory() {
  pool_.for_each(kMemoryBytes / kTileBytes, [&](int tile, int) {
    for (size_t offset = 0; offset < kTileBytes / kStreams; offset += kLineBytes) {
      for (int stream = 0; stream < kStreams; stream++) {
        const std::byte* line = memory_.data() + tile * kTileBytes + stream * (kTileBytes / kStreams) + offset;
        __builtin_prefetch(line + kLookAheadBytes);
        asm volatile("" : : "r"(*line));
      }
    }
  });
  return kMemoryBytes;
}

double Probe::multiply_add() {
  std::atomic<int64_t> flops = 0;
  Step step({});
  pool_.for_each(100 * pool_.threads(), [&](int, int) { spin_({&flops}, step, pool_); });
  return flops;
}

}  // namespace greenroom
