#include "mapping.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace greenroom {
namespace {

// Older C libraries don't name these, and older kernels refuse them harmlessly.
constexpr int kAdvisePopulateRead = 22;
constexpr int kAdviseCollapse = 25;

std::byte* checked(void* mapped) {
  if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  return static_cast<std::byte*>(mapped);
}

std::byte* reserve(size_t bytes, int protection) {
  return checked(mmap(nullptr, bytes + kHugePageBytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

std::byte* aligned(std::byte* address) { return address + -reinterpret_cast<uintptr_t>(address) % kHugePageBytes; }

}  // namespace

Mapping::Mapping(size_t bytes) : bytes_(bytes), reservation_(reserve(bytes, PROT_READ | PROT_WRITE)) {
  data_ = aligned(reservation_);
  madvise(data_, bytes, MADV_HUGEPAGE);
}

Mapping::Mapping(int fd, size_t bytes, bool writable) : bytes_(bytes), reservation_(reserve(bytes, PROT_NONE)) {
  const auto map = [&](int sharing) {
    return mmap(aligned(reservation_), bytes, PROT_READ | (writable ? PROT_WRITE : 0), sharing | MAP_FIXED, fd, 0);
  };
  void* mapped = map(MAP_SHARED);
  // Before Linux 6.7, a write-sealed memfd can be mapped only privately. Its pages are shared all the same.
  if (mapped == MAP_FAILED && errno == EPERM && !writable) mapped = map(MAP_PRIVATE);
  if (mapped == MAP_FAILED) close();
  data_ = checked(mapped);
}

bool Mapping::collapse(size_t offset) {
  // The kernel won't collapse a range with no page in it, and a read makes one.
  [[maybe_unused]] const std::byte first = *static_cast<volatile std::byte*>(data_ + offset);
  return madvise(data_ + offset, kHugePageBytes, kAdviseCollapse) == 0;
}

void Mapping::populate() { madvise(data_, bytes_, kAdvisePopulateRead); }

void Mapping::close() {
  if (reservation_) munmap(reservation_, bytes_ + kHugePageBytes);
  data_ = reservation_ = nullptr;
  bytes_ = 0;
}

}  // namespace greenroom
