// Attention over cached latents. Every head reads the same latents, so a tile is one token's band of heads against one
// span of its keys, and needs no mask: it touches only the slots that its token may see.
//
// As in attention.cpp, spans lie at fixed absolute positions and each gets a softmax of its own. They are combined in
// order, so it makes no difference which thread did a span.
#include "operations/latent.h"

#include "coded_pages.h"
#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kWaveSpans = 32;  // For each thread. It bounds the memory for shares.

template <class T>
constexpr bool kPaired = std::is_same_v<Factor<T>, BFloat16>;

// A pair dot does twice the work for each load, so one panel of heads is enough for it.
template <class T>
constexpr int kBandPanels = kPaired<T> ? 1 : kMinTilePanels;

// Some heads of one token.
struct Band {
  int row, first_head, heads, tokens;
  int first_share;  // Within its wave. Each of its spans has one, in order.

  int spans() const { return ceil_div(tokens, kSpanTokens); }
};

// What a band makes of one span: a softmax for each head, and then each head's weighted sum of latents.
struct Share {
  static constexpr int kMaxHeads = kMinTilePanels * kPanelOutputs;

  float* data;
  int rank;

  static int64_t floats(int heads, int rank) { return 2 * kMaxHeads + heads * round_up(rank, kPairLanes); }

  float* peaks() const { return data; }
  float* totals() const { return data + kMaxHeads; }
  float* sums(int head) const { return data + floats(head, rank); }
};

// Scores are a matmul whose weights are the band's queries, and whose rows are a page's tokens.
template <class T>
class SpanAttention {
  using F = Factor<T>;
  static constexpr int kHeads = kBandPanels<T> * kPanelOutputs, kVectors = kHeads / kLanes;
  static constexpr int kTileSlots = std::min(kPageTokens, rows_that_fit(kBandPanels<T>));

 public:
  static int64_t scratch_floats(const LatentPages& cache) {
    return staging_floats(cache) + (cache.coding == KVCoding::kNone ? 0 : kSpanTokens * cache.width());
  }

  SpanAttention(const AttendLatents& op, const Step& step, const Band& band, int span, float* scratch)
      : op_(op),
        band_(band),
        cache_(op.cache),
        width_(staged_width(op.cache)),
        tokens_(std::min(kSpanTokens, band.tokens - span * kSpanTokens)),
        pages_(&step.tokens[band.row].chunk->page_tables[op.cache.group][span * kSpanTokens / kPageTokens]),
        pages_left_(ceil_div(band.tokens - span * kSpanTokens, kPageTokens)),
        queries_(reinterpret_cast<F*>(scratch)),
        staged_(queries_ + kHeads * width_) {
    if constexpr (kExpandsTo<T>) {
      if (cache_.coding != KVCoding::kNone) expand(scratch + staging_floats(cache_));
    }
  }

  // They stay in the scratch memory, for the band's other spans.
  void pack_queries() {
    const int rank = op_.cache.rank, rotary_dim = op_.cache.rotary_dim;
    for (int first = 0; first < kHeads; first += kPanelOutputs) {
      for (int i = 0; i < kPanelOutputs; i++) {
        const int head = band_.first_head + std::min(first + i, band_.heads - 1);  // Spare lanes repeat the last.
        stage_row(i, kPanelOutputs, op_.queries[band_.row] + head * rank,
                  op_.rotary_queries[band_.row] + head * rotary_dim);
      }
      F* line = queries_ + first * width_;
      for (const F* block = staged_; block < staged_ + kPanelOutputs * width_; block += kPanelOutputs * kStagedInputs) {
        for (int input = 0; input < kStagedInputs; input += kLineInputs<F>, line += kLineElements<F>) {
          UNROLLED for (int i = 0; i < kPanelOutputs; i++) {
            std::memcpy(line + i * kLineInputs<F>, block + i * kStagedInputs + input, sizeof(uint32_t));
          }
        }
      }
    }
  }

  void write(Share share) {
    for (int page = 0; page * kPageTokens < tokens_; page++) {
      const RowBatches slots(tokens_in(page), kTileSlots);
      for (int batch = 0; batch < slots.count; batch++) {
        with_constant<kTileSlots>(slots.size(batch), [&]<int kSlots>() { score<kSlots>(page, slots.first(batch)); });
      }
    }
    weigh(share);
    const RowBatches heads(band_.heads, kMaxTileRows);
    for (int dim = 0; dim < op_.cache.rank; dim += kPairLanes) {
      for (int batch = 0; batch < heads.count; batch++) {
        const int first = heads.first(batch);
        with_constant<kMaxTileRows>(heads.size(batch), [&]<int kRows>() { gather<kRows>(share, first, dim); });
      }
    }
  }

 private:
  static int64_t staged_width(const LatentPages& cache) {
    return round_up(cache.rank, kStagedInputs) + round_up(cache.rotary_dim, kStagedInputs);
  }

  static int64_t staging_floats(const LatentPages& cache) {
    return round_up((kHeads + kPanelOutputs + kTileSlots) * staged_width(cache), 1024);
  }

  // Makes plain pages of the span's codes, to be read in their place.
  void expand(float* scratch) {
    static constexpr int kInOrder[kSpanPages] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const int pages = ceil_div(tokens_, kPageTokens);
    cache_.data = scratch, cache_.page_stride = kPageTokens * cache_.width();
    with_codes(op_.cache.coding, [&]<class Codes>() {
      for (int page = 0; page < pages; page++) {
        const int64_t ahead = pages_[std::min(page + 1, pages_left_ - 1)] - pages_[page];
        CodedLatents<Codes>(op_.cache, pages_[page]).template expand<T>(ahead * op_.cache.page_stride, cache_, page);
      }
    });
    pages_ = kInOrder, pages_left_ = pages;
  }

  int tokens_in(int page) const { return std::min(kPageTokens, tokens_ - page * kPageTokens); }

  // Lays one of so many rows out as add_lines reads it, with each of its two parts padded with zeros.
  template <class From>
  INLINED void stage_row(int row, int rows, const From* latent, const From* rotary) {
    F* __restrict to = staged_ + row * kStagedInputs;
    const auto stage_part = [&](const From* __restrict from, int count) INLINED {
      for (; count >= kStagedInputs; count -= kStagedInputs, from += kStagedInputs, to += rows * kStagedInputs) {
        if constexpr (std::is_same_v<From, F>) {
          std::memcpy(to, from, kStagedInputs * sizeof(F));
        } else {
          for (int i = 0; i < kStagedInputs; i += kPairLanes) stage_pair(to + i, from + i);
        }
      }
      if (count == 0) return;
      for (int i = 0; i < kStagedInputs; i++) to[i] = i < count ? F(from[i]) : F(0.f);
      to += rows * kStagedInputs;
    };
    stage_part(latent, op_.cache.rank);
    stage_part(rotary, op_.cache.rotary_dim);
  }

  INLINED static void stage_pair(F* to, const float* from) { store_factors(to, load(from), load(from + kLanes)); }

  INLINED static void stage_pair(F* to, const BFloat16* from) {
    const Floats even = widen(load<Words>(from), 0), odd = widen(load<Words>(from), 1);
    store_factors(to, interleave<0>(even, odd), interleave<1>(even, odd));
  }

  template <int kSlots>
  [[gnu::noinline]] void score(int page, int first_slot) {
    const LatentPages& cache = cache_;
    for (int i = 0; i < kSlots; i++) {
      const int slot = first_slot + i;
      stage_row(i, kSlots, cache.latent<T>(pages_[page], slot), cache.rotary_key<T>(pages_[page], slot));
    }
    // Each batch of slots fetches as large a part of the next page.
    const T* ahead = cache.latent<T>(pages_[std::min(page + 1, pages_left_ - 1)], 0) + first_slot * cache.width();
    const F* panels[kBandPanels<T>];
    for (int p = 0; p < kBandPanels<T>; p++) panels[p] = queries_ + p * kPanelOutputs * width_;
    Floats sums[kSlots][kVectors] = {};
    add_lines<F>(sums, panels, width_ / kLineInputs<F>, staged_, [&]() INLINED {
      __builtin_prefetch(ahead, 0, 2);
      ahead += kSlots * kLineInputs<F>;
    });
    UNROLLED for (int i = 0; i < kSlots; i++) {
      float* scores = scores_[page * kPageTokens + first_slot + i];
      UNROLLED for (int v = 0; v < kVectors; v++) store(scores + v * kLanes, sums[i][v]);
    }
  }

  // Turns scores into weights. For a pair dot, an even token's row gets each head's weights of it and of the next.
  void weigh(Share share) {
    for (int head = 0; head < band_.heads; head += kLanes) {
      Floats peaks = broadcast(-kInfinity), totals = {};
      for (int token = 0; token < tokens_; token++) peaks = max(peaks, load(scores_[token] + head));
      const auto weights_of = [&](int token) INLINED {
        return token < tokens_ ? exp2((load(scores_[token] + head) - peaks) * (op_.scale * kLog2E)) : Floats{};
      };
      for (int token = 0; token < tokens_; token += 2) {
        const Floats even = weights_of(token), odd = weights_of(token + 1);
        totals += even + odd;
        if constexpr (kPaired<T>) {
          F* const pairs = reinterpret_cast<F*>(scores_[token] + head);
          store_factors(pairs, interleave<0>(even, odd), interleave<1>(even, odd));
        } else {
          store(scores_[token] + head, even), store(scores_[token + 1] + head, odd);
        }
      }
      store(share.peaks() + head, peaks);
      store(share.totals() + head, totals);
    }
  }

  // Sums some dimensions of the latents, each times its weight. Lanes past the rank are never read again.
  template <int kRows>
  [[gnu::noinline]] void gather(Share share, int first_head, int dim) const {
    constexpr bool kHalves = std::is_same_v<T, BFloat16>;
    constexpr int kStep = kPaired<T> ? 2 : 1;
    const int64_t rank = op_.cache.rank;
    const float* weights = scores_[0] + first_head;
    Floats sums[kRows][2] = {};
    for (int page = 0; page * kPageTokens < tokens_; page++) {
      const T* latent = cache_.latent<T>(pages_[page], 0) + dim;
      for (int left = tokens_in(page); left > 0; left -= kStep, latent += kStep * rank, weights += kStep * kHeads) {
        if constexpr (kPaired<T>) {
          // A last token that has no next pairs with itself, at a weight of zero.
          const Words first = load<Words>(latent), second = load<Words>(left > 1 ? latent + rank : latent);
          const Words pairs[] = {(first & 0xffff) | second << 16, first >> 16 | (second & 0xffff0000)};
          add_words<T>(
              sums, [&](int v) INLINED { return pairs[v]; },
              [&](int i) INLINED { return reinterpret_cast<const F*>(weights + i); });
        } else {
          add_outer_product(
              sums, [&](int i) INLINED { return weights[i]; },
              [&](int v) INLINED { return kHalves ? widen(load<Words>(latent), v) : load(latent + v * kLanes); });
        }
      }
    }
    // A load of bfloat16 gave a vector of even dimensions and one of odd ones.
    UNROLLED for (int i = 0; i < kRows; i++) {
      float* out = share.sums(first_head + i) + dim;
      store(out, kHalves ? interleave<0>(sums[i][0], sums[i][1]) : sums[i][0]);
      store(out + kLanes, kHalves ? interleave<1>(sums[i][0], sums[i][1]) : sums[i][1]);
    }
  }

  const AttendLatents& op_;
  const Band& band_;
  LatentPages cache_;
  const int64_t width_;
  const int tokens_;
  const int* pages_;  // From the span's first on.
  int pages_left_;
  F *const queries_, *const staged_;
  alignas(kLineBytes) float scores_[kSpanTokens][kHeads];
};

// Makes one head's result from its band's shares.
void combine(const AttendLatents& op, const Band& band, int head, float* shares, int64_t share_floats) {
  const int rank = op.cache.rank;
  const auto share_of = [&](int span) { return Share{shares + (band.first_share + span) * share_floats, rank}; };
  float peak = -kInfinity, total = 0;
  for (int span = 0; span < band.spans(); span++) peak = std::max(peak, share_of(span).peaks()[head]);

  float* const sums = share_of(0).sums(head);
  for (int span = 0; span < band.spans(); span++) {
    const Share share = share_of(span);
    const Floats shrink = exp2(broadcast(share.peaks()[head] - peak) * (op.scale * kLog2E));
    total += share.totals()[head] * shrink[0];
    for (int dim = 0; dim < rank; dim += kLanes) {
      store(sums + dim, multiply_add(load(share.sums(head) + dim), shrink, span ? load(sums + dim) : Floats{}));
    }
  }
  float* const out = op.out[band.row] + (band.first_head + head) * rank;
  for (int dim = 0; dim < rank; dim += kLanes) store_up_to(rank - dim, out + dim, load(sums + dim) * (1 / total));
}

// Bands whose spans are all computed side by side, and then combined.
template <class T>
class Wave {
 public:
  static constexpr int kHeads = kBandPanels<T> * kPanelOutputs;

  Wave(const AttendLatents& op, const Step& step, Pool& pool) : op_(op), step_(step), pool_(pool) {}

  void add(int row, int first_head, int heads) {
    const Band band{row, first_head, heads, step_.tokens[row].position + 1, int(band_of_share_.size())};
    band_of_share_.insert(band_of_share_.end(), band.spans(), bands_.size());
    bands_.push_back(band);
    if (int(band_of_share_.size()) >= kWaveSpans * pool_.threads()) finish();
  }

  void finish() {
    const int64_t own_floats = SpanAttention<T>::scratch_floats(op_.cache);
    const int64_t share_floats = Share::floats(kHeads, op_.cache.rank);
    float* const scratch = pool_.scratch<float>(pool_.threads() * own_floats + band_of_share_.size() * share_floats);
    float* const shares = scratch + pool_.threads() * own_floats;
    std::vector<const Band*> packed(pool_.threads());  // Whose queries each thread holds.
    pool_.for_each(band_of_share_.size(), [&](int share, int thread) {
      const Band& band = bands_[band_of_share_[share]];
      SpanAttention<T> attention(op_, step_, band, share - band.first_share, scratch + thread * own_floats);
      if (std::exchange(packed[thread], &band) != &band) attention.pack_queries();
      attention.write({shares + share * share_floats, op_.cache.rank});
    });
    for_each_row(pool_, bands_.size() * kHeads, [&](int index) {
      const Band& band = bands_[index / kHeads];
      if (index % kHeads < band.heads) combine(op_, band, index % kHeads, shares, share_floats);
    });
    bands_.clear();
    band_of_share_.clear();
  }

 private:
  const AttendLatents& op_;
  const Step& step_;
  Pool& pool_;
  std::vector<Band> bands_;
  std::vector<int> band_of_share_;
};

}  // namespace

template <>
void run(const AttendLatents& op, Step& step, Pool& pool) {
  with_read_type(op.cache, [&]<class T>() {
    const int heads = op.queries.width / op.cache.rank, band = Wave<T>::kHeads;
    Wave<T> wave(op, step, pool);
    for (int row = 0; row < step.count(Rows::kTokens); row++) {
      for (int head = 0; head < heads; head += band) wave.add(row, head, std::min(band, heads - head));
    }
    wave.finish();
  });
}

template <>
void run(const StoreLatents& op, Step& step, Pool& pool) {
  for_each_row(pool, step.count(Rows::kTokens), [&](int row) {
    const Step::Token& token = step.tokens[row];
    const int page = token.chunk->page_tables[op.cache.group][token.position / kPageTokens];
    const int slot = token.position % kPageTokens;
    if (op.cache.coding != KVCoding::kNone) {
      return with_codes(op.cache.coding, [&]<class Codes>() {
        const CodedLatents<Codes> coded(op.cache, page);
        coded.latents.write(slot, op.latents[row]);
        coded.keys.write(slot, op.keys[row]);
      });
    }
    with_stored_type(op.cache.precision, [&]<class T>() {
      const auto narrow = [](float value) { return T(value); };
      std::transform(op.latents[row], op.latents[row] + op.cache.rank, op.cache.latent<T>(page, slot), narrow);
      std::transform(op.keys[row], op.keys[row] + op.cache.rotary_dim, op.cache.rotary_key<T>(page, slot), narrow);
    });
  });
}

template <>
void run(const ProjectHeads& op, Step& step, Pool& pool) {
  std::vector<Product> products;
  for (int head = 0; head < op.x.width / op.first.inputs; head++) {
    Matrix weight = op.first;
    weight.data = static_cast<char*>(weight.data) + head * op.head_bytes;
    const Activations x{op.x.data + head * weight.inputs, op.x.stride, weight.inputs};
    const Activations out{op.out.data + head * weight.outputs, op.out.stride, weight.outputs};
    const int first_output = head * round_up(weight.outputs, kMaxTilePanels * kPanelOutputs);
    const Adapted adapted{step.adapters(op.rows), op.first.data, first_output};
    products.push_back({step.count(op.rows), x, weight, nullptr, false, out, adapted});
  }
  multiply(products, pool);
}

}  // namespace greenroom::KERNEL_PATH
