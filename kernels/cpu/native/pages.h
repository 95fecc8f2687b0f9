// How keys and values lie in the cache's pages.
#pragma once

#include "layout.h"

namespace greenroom {

enum class Reach { kFull, kSliding, kChunked, kCross };
enum class KVCoding { kNone, kFp8, kInt8, kNvfp4 };

// One layer's part of every KV page. Each head has its values and then its keys. Keys are one panel whose outputs are
// the page's tokens. Values are rows with a word for each dimension, which holds one token's float32 or two tokens'
// bfloat16. They come first so that a vector load may run past their end.
//
// With a coding, a head has two sheets of kernels/kv_codes.h instead, the stride is in bytes, and the precision is
// the least that they may be expanded to.
struct KVPages {
  void* data;
  Precision precision;
  KVCoding coding;
  int64_t page_stride;
  int group, heads, head_dim;
  Reach reach;
  int window;

  int first_visible(int position) const {
    if (reach == Reach::kSliding) return position < window ? 0 : position + 1 - window;
    return reach == Reach::kChunked ? position - position % window : 0;
  }

  int last_visible(int horizon) const { return reach == Reach::kCross ? window - 1 : horizon; }

  template <class T>
  T* values(int64_t page, int head) const {
    return static_cast<T*>(data) + page * page_stride + int64_t{head} * 2 * kPageTokens * head_dim;
  }

  template <class T>
  T* keys(int64_t page, int head) const {
    return values<T>(page, head) + kPageTokens * head_dim;
  }
};

}  // namespace greenroom
