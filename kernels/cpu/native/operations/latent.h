// The arguments of the operations in kernels/operations/latent.py.
#pragma once

#include "pages.h"
#include "step.h"

namespace greenroom {

// One layer's part of every page: its tokens' latents, and then their rotary keys. Latents come first so that a vector
// load may run past their end. With a coding, each of the two is a sheet, as in KVPages.
struct LatentPages {
  void* data;
  Precision precision;
  KVCoding coding;
  int64_t page_stride;
  int group, rank, rotary_dim;

  int width() const { return rank + rotary_dim; }

  template <class T>
  T* latent(int64_t page, int slot) const {
    return static_cast<T*>(data) + page * page_stride + slot * rank;
  }

  template <class T>
  T* rotary_key(int64_t page, int slot) const {
    return latent<T>(page, kPageTokens) + slot * rotary_dim;
  }
};

struct ProjectHeads {
  Rows rows;
  Activations x;
  Matrix first;  // The first head's weight. The others follow, `head_bytes` apart.
  int64_t head_bytes;
  Activations out;
};

struct StoreLatents {
  Activations latents, keys;
  LatentPages cache;
};

struct AttendLatents {
  Activations queries, rotary_queries;
  LatentPages cache;
  float scale;
  Activations out;
};

}  // namespace greenroom
