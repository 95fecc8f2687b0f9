// Pages of codes. Attention never reads them: a thread expands them into plain pages of its own.
#pragma once

#include <numeric>
#include <utility>

#include "attention_plan.h"
#include "kv_codes.h"
#include "operations/latent.h"
#include "vector/group.h"

namespace greenroom::KERNEL_PATH {

constexpr int kCodedLookAheadPages = 4;

inline int rotation_dims(int head_dim) { return std::gcd(head_dim, kGroupInputs); }

// Keys are coded after this, with a factor of 1. A query gets it too, with one over `rotation_dims`.
inline void mix_dims(const float* from, int head_dim, float factor, float* to) {
  const int dims = rotation_dims(head_dim);
  for (int first = 0; first < head_dim; first += dims) {
    Group group(from + first, dims);
    group.rotate();
    for (int v = 0; v < dims / kLanes; v++) store(to + first + v * kLanes, group.parts[v] * factor);
  }
}

// One head's part of a page.
template <class Codes>
struct CodedHead {
  Sheet<Codes, Across::kDims> values;
  Sheet<Codes, Across::kTokens> keys;

  CodedHead(const KVPages& cache, int64_t page, int head)
      : values(static_cast<uint8_t*>(cache.data) + page * cache.page_stride +
                   head * 2 * decltype(values)::size_bytes(cache.head_dim),
               cache.head_dim),
        keys(values.end(), cache.head_dim) {}

  // Lays them out as KVPages has a plain head.
  template <class T>
  [[gnu::noinline]] void expand(int64_t head_dim, int64_t ahead_bytes, T* to) const {
    const auto store_two = [](T* line, int64_t lane, int64_t line_lanes, Floats first, Floats second) INLINED {
      if constexpr (kLineInputs<T> == 2) {
        store_factors(line + 2 * lane, interleave<0>(first, second), interleave<1>(first, second));
      } else {
        store(line + lane, first), store(line + line_lanes + lane, second);
      }
    };
    values.read(ahead_bytes, [&](int dim, int slot, Floats first, Floats second) INLINED {
      store_two(to + slot * head_dim, dim, head_dim, first, second);
    });
    keys.read(ahead_bytes, [&](int dim, int slot, Floats first, Floats second) INLINED {
      store_two(to + (head_dim + dim) * kPageTokens, slot, kPageTokens, first, second);
    });
  }
};

template <class Codes>
struct CodedLatents {
  Sheet<Codes, Across::kDims> latents, keys;

  CodedLatents(const LatentPages& cache, int64_t page)
      : latents(static_cast<uint8_t*>(cache.data) + page * cache.page_stride, cache.rank),
        keys(latents.end(), cache.rotary_dim) {}

  template <class T>
  [[gnu::noinline]] void expand(int64_t ahead_bytes, const LatentPages& plain, int page) const {
    expand_sheet(latents, ahead_bytes, plain.latent<T>(page, 0), plain.rank);
    expand_sheet(keys, ahead_bytes, plain.rotary_key<T>(page, 0), plain.rotary_dim);
  }

 private:
  template <class T>
  static void expand_sheet(Sheet<Codes, Across::kDims> sheet, int64_t ahead_bytes, T* to, int64_t dims) {
    sheet.read(ahead_bytes, [&](int dim, int slot, Floats first, Floats second) INLINED {
      T both[2][kLanes];
      store_factors(both[0], first, second);
      UNROLLED for (int i = 0; i < 2; i++) std::memcpy(to + (slot + i) * dims + dim, both[i], sizeof both[i]);
    });
  }
};

// The heads that one thread has expanded in one attention. A chunk's runs all read the same pages, so many are kept
// for them. Any other team reads each page once, and is faster with few.
template <class T>
class alignas(kLineBytes) ExpandedHeads {
  static constexpr int kManyPages = 512;

 public:
  static int64_t scratch_floats(const KVPages& cache) {
    return cache.coding == KVCoding::kNone ? 0 : kManyPages * head_elements(cache) * sizeof(T) / sizeof(float);
  }

  ExpandedHeads(const KVPages& cache, float* scratch)
      : cache_(cache), data_(reinterpret_cast<T*>(scratch)), held_(kManyPages, -1) {}

  // After this, `values` has the team's pages in that span, by their entries in its table.
  void expand(const Team& team, int head, int span) {
    place_mask_ = (team.rows.size() >= kTeamRows ? kManyPages : kSpanPages) - 1;
    const Range entries = team.pages_in(span);
    with_codes(cache_.coding, [&]<class Codes>() {
      for (int entry = entries.begin; entry < entries.end; entry++) {
        const int64_t page = team.table[entry], name = page * cache_.heads + head;
        if (std::exchange(held_[entry & place_mask_], name) == name) continue;
        const int64_t ahead = team.table[std::min(entry + kCodedLookAheadPages, team.pages.end - 1)] - page;
        CodedHead<Codes>(cache_, page, head).expand(cache_.head_dim, ahead * cache_.page_stride, values(entry));
      }
    });
  }

  T* values(int entry) const { return data_ + (entry & place_mask_) * head_elements(cache_); }

 private:
  static int64_t head_elements(const KVPages& cache) { return 2 * kPageTokens * cache.head_dim; }

  const KVPages& cache_;
  T* const data_;
  int place_mask_ = 0;
  std::vector<int64_t> held_;  // Which page and head each place has.
};

}  // namespace greenroom::KERNEL_PATH
