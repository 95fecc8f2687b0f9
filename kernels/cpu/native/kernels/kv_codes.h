// The codes of a quantized KV cache, as kernels/reference/kv_codes.py defines them.
#pragma once

#include "pages.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {

// A float with a sign, whose least normal number is 2^kLeastExponent.
template <int kWidth, int kMantissaBits, int kLeastExponent>
struct Minifloat {
  static constexpr int kBits = kWidth, kShift = 23 - kMantissaBits;
  static constexpr uint32_t kSign = 0x80000000, kLeastNormal = (127 + kLeastExponent) << 23;

  // The sum with a large enough power of two has no bits to spare, so it counts the magnitude's steps.
  static Words encode(Floats x) {
    const Floats magnitude = (Floats)((Words)x & ~kSign);
    const Words binade = (Words)max(magnitude, (Floats)(Words{} + kLeastNormal)) & 0x7f800000;
    const Words rounder = binade + (kShift << 23), steps = (Words)(magnitude + (Floats)rounder) - rounder;
    return (((binade - kLeastNormal) >> kShift) + steps) | ((Words)x & kSign) >> (32 - kBits);
  }

  // As with every `decode`, the code is in a word's top bits, and the others may be anything.
  static Floats decode(Words top) {
    using Ints = int32_t __attribute__((vector_size(sizeof top)));
    const Words moved = (Words)((Ints)top >> (32 - kBits - kShift)) & (kSign | ((1 << (kBits - 1)) - 1) << kShift);
    return (Floats)moved * std::bit_cast<float>(kLeastNormal + (126 << 23));
  }
};

struct Fp8Codes : Minifloat<8, 3, -6> {
  static constexpr float kLargest = 448;
  static constexpr bool kScalesBlocks = false;
};

struct Int8Codes {
  static constexpr int kBits = 8;
  static constexpr float kLargest = 127;
  static constexpr bool kScalesBlocks = false;

  static Words encode(Floats x) { return (Words)(x + 0x1.8p23f); }

  static Floats decode(Words top) {
    using Ints = int32_t __attribute__((vector_size(sizeof top)));
    return __builtin_convertvector((Ints)top >> 24, Floats);
  }
};

struct Nvfp4Codes {
  static constexpr int kBits = 4;
  static constexpr float kLargestCode = 6, kLargest = kLargestCode * Fp8Codes::kLargest, kLeastBlockScale = 0x1p-6f;
  static constexpr bool kScalesBlocks = true;

  static Words encode(Floats x) {
    return Minifloat<4, 1, 0>::encode(-max(-max(x, broadcast(-kLargestCode)), broadcast(-kLargestCode)));
  }

  // Not as a Minifloat: 0.5 is common, and would pass through a subnormal, which some CPUs are very slow on.
  static Floats decode(Words top) {
    static constexpr float kLevels[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
    if constexpr (kLanes == 16) return __builtin_shuffle(load(kLevels), top >> 28);
    const Floats normal = (Floats)((top >> 6 & 0x01c00000) + (126 << 23)), small = normal + normal - 1;
    return (Floats)((Words)(small < normal ? small : normal) | (top & 0x80000000));
  }
};

// Calls work.operator()<Codes>(), unless there is no coding.
template <class Work>
void with_codes(KVCoding coding, Work work) {
  if (coding == KVCoding::kFp8) work.template operator()<Fp8Codes>();
  if (coding == KVCoding::kInt8) work.template operator()<Int8Codes>();
  if (coding == KVCoding::kNvfp4) work.template operator()<Nvfp4Codes>();
}

// Codes are expanded only to a type that is multiplied as it is.
template <class T>
constexpr bool kExpandsTo = std::is_same_v<T, Factor<T>>;

// Calls work.operator()<T>() with the type that attention reads a cache's pages in, once any codes are expanded.
template <class Cache, class Work>
void with_read_type(const Cache& cache, Work work) {
  with_stored_type(cache.coding == KVCoding::kNone || kHasPairDot ? cache.precision : Precision::kFloat32, work);
}

// Which way a vector load runs through a sheet's codes.
enum class Across { kDims, kTokens };

// One vector for each token of a page: the codes, then the tokens' scales, and then any scales of blocks, as
// [block][token]. The codes are in blocks of 16 dimensions, each of which is [token][word] or [word][token]. Code i of
// a block is in word i % kWords, so no two tokens share a word, and a broadcast and a shift spread a block over lanes.
template <class Codes, Across kAcross>
class Sheet {
  static constexpr int kBlockDims = 16, kBits = Codes::kBits, kWords = kBlockDims * kBits / 32;
  static constexpr int kBlockBytes = kPageTokens * kWords * sizeof(uint32_t);
  static constexpr float kLeastPeak = 0x1p-100f;

 public:
  static int64_t size_bytes(int dims) {
    return dims / kBlockDims * (kBlockBytes + Codes::kScalesBlocks * kPageTokens) + kPageTokens * sizeof(float);
  }

  Sheet(uint8_t* data, int dims)
      : blocks_(dims / kBlockDims),
        words_(reinterpret_cast<uint32_t*>(data)),
        scales_(reinterpret_cast<float*>(data + blocks_ * kBlockBytes)),
        block_scales_(reinterpret_cast<uint8_t*>(scales_ + kPageTokens)) {}

  uint8_t* end() const { return reinterpret_cast<uint8_t*>(words_) + size_bytes(blocks_ * kBlockDims); }

  // No code stands for a NaN or an infinity, so the scale does.
  void write(int slot, const float* vector) const {
    const float peak = peak_of(vector, blocks_ * kBlockDims), scale = std::max(peak, kLeastPeak) / Codes::kLargest;
    scales_[slot] = peak < kInfinity ? scale : __builtin_nanf("");
    for (int block = 0; block < blocks_; block++, vector += kBlockDims) {
      Floats block_scale = broadcast(1);
      if constexpr (Codes::kScalesBlocks) {
        const float wanted = peak_of(vector, kBlockDims) / scale / Codes::kLargestCode;
        const Words code = Fp8Codes::encode(broadcast(std::max(wanted, Codes::kLeastBlockScale)));
        block_scales_[block * kPageTokens + slot] = code[0];
        block_scale = Fp8Codes::decode(code << 24);
      }
      uint32_t words[kWords] = {};
      UNROLLED for (int dim = 0; dim < kBlockDims; dim += kLanes) {
        const Words codes = Codes::encode(load(vector + dim) / scale / block_scale) & ((1 << kBits) - 1);
        UNROLLED for (int lane = 0; lane < kLanes; lane++) {
          words[lane % kWords] |= codes[lane] << (dim + lane) / kWords * kBits;
        }
      }
      for (int w = 0; w < kWords; w++) *word(block, slot, w) = words[w];
    }
  }

  // Calls take(dim, slot, first, second) with two dimensions of some tokens, or with some dimensions of two tokens,
  // until it has had them all. The same sheet `ahead_bytes` further on is fetched at the same pace.
  template <class Take>
  INLINED void read(int64_t ahead_bytes, Take take) const {
    const Sheet sheet = *this;  // The compiler would otherwise read it again after each store.
    prefetch(reinterpret_cast<const char*>(scales_) + ahead_bytes);
    prefetch(end() - 1 + ahead_bytes);
    for (int block = 0; block < sheet.blocks_; block++) {
      UNROLLED for (int line = 0; line < kBlockBytes; line += kLineBytes) {
        prefetch(reinterpret_cast<const char*>(sheet.word(block, 0, 0)) + line + ahead_bytes);
      }
      float scales[kPageTokens];
      UNROLLED for (int i = 0; i < kPageTokens; i += kLanes) store(scales + i, sheet.scales_of(block, i));
      constexpr bool kOfTokens = kAcross == Across::kTokens;
      UNROLLED for (int pair = 0; pair < kBlockDims; pair += 2) {
        UNROLLED for (int lane = 0; lane < kBlockDims; lane += kLanes) {
          const auto numbers = [&](int i) INLINED {
            if constexpr (kOfTokens) return sheet.levels_of_tokens(block, i, lane) * load(scales + lane);
            return sheet.levels_of_dims(block, lane, i) * scales[i];
          };
          const int dim = kOfTokens ? pair : lane, slot = kOfTokens ? lane : pair;
          take(block * kBlockDims + dim, slot, numbers(pair), numbers(pair + 1));
        }
      }
    }
  }

 private:
  // As integers, a NaN is the greatest of magnitudes.
  static float peak_of(const float* numbers, int count) {
    uint32_t peak = 0;
    for (int i = 0; i < count; i++) peak = std::max(peak, std::bit_cast<uint32_t>(numbers[i]) & 0x7fffffff);
    return std::bit_cast<float>(peak);
  }

  template <class LaneAt>
  INLINED static Words words_from(LaneAt lane_at) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) INLINED {
      return Words{uint32_t(lane_at(kLane))...};
    }(std::make_integer_sequence<int, kLanes>{});
  }

  static constexpr int shift_to_top(int dim) { return 32 - kBits - dim / kWords * kBits; }

  uint32_t* word(int block, int slot, int w) const {
    return words_ + block * kPageTokens * kWords +
           (kAcross == Across::kTokens ? w * kPageTokens + slot : slot * kWords + w);
  }

  INLINED Floats scales_of(int block, int first_slot) const {
    if constexpr (!Codes::kScalesBlocks) return load(scales_ + first_slot);
    const uint8_t* codes = block_scales_ + block * kPageTokens + first_slot;
    const Words top = words_from([&](int lane) INLINED { return codes[lane]; }) << 24;
    return Fp8Codes::decode(top) * load(scales_ + first_slot);
  }

  INLINED Floats levels_of_tokens(int block, int dim, int first_slot) const {
    return Codes::decode(load<Words>(word(block, first_slot, dim % kWords)) << shift_to_top(dim));
  }

  INLINED Floats levels_of_dims(int block, int first_dim, int slot) const {
    const uint32_t* words = word(block, slot, 0);
    const Words spread = words_from([&](int lane) INLINED { return words[lane % kWords]; });
    return Codes::decode(spread << words_from([&](int lane) INLINED { return shift_to_top(first_dim + lane); }));
  }

  int blocks_;
  uint32_t* words_;
  float* scales_;
  uint8_t* block_scales_;
};

}  // namespace greenroom::KERNEL_PATH
