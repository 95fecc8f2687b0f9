// Memory mapped at a huge-page boundary, without which the kernel can't use huge pages for it.
#pragma once

#include <cstddef>

namespace greenroom {

constexpr size_t kHugePageBytes = 2 << 20;

class Mapping {
 public:
  explicit Mapping(size_t bytes);  // Private zeros, committed as they are touched.
  Mapping(int fd, size_t bytes, bool writable);
  Mapping(const Mapping&) = delete;
  ~Mapping() { close(); }

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }

  // Both are best effort.
  bool collapse(size_t offset);  // Moves the 2 MB from here to a huge page, and says whether it could.
  void populate();               // Fills in the page tables.

  void close();

 private:
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
  std::byte* reservation_ = nullptr;
};

}  // namespace greenroom
