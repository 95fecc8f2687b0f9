// Attention over cached latents. Every head reads the same latents, so a tile is one token's band of heads against one
// span of its keys, and needs no mask: it touches only the slots that its token may see.
//
// As in attention.cpp, spans lie at fixed absolute positions and each gets a softmax of its own. They are combined in
// order, so it makes no difference which thread did a span.
#include "operations/latent.h"

#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kSpanTokens = 256;
constexpr int kBandHeads = kMinTilePanels * kPanelOutputs;
constexpr int kBandVectors = kBandHeads / kLanes;
constexpr int kWaveSpans = 64;          // For each thread. It bounds the memory for shares.

// Some heads of one token.
struct Band {
  int row, first_head, heads, tokens;
  int first_share;  // Within its wave. Each of its spans has one, in order.

  int spans() const { return ceil_div(tokens, kSpanTokens); }
};

// What a band makes of one span: a softmax for each head, and then each head's weighted sum of latents.
struct Share {
  float* data;
  int rank;

  static int64_t floats(int rank) { return kBandHeads * (2 + round_up(rank, kPairLanes)); }

  float* peaks() const { return data; }
  float* totals() const { return data + kBandHeads; }
  float* sums(int head) const { return data + 2 * kBandHeads + head * round_up(rank, kPairLanes); }
};

template <class T>
class SpanAttention {
 public:
  static int64_t scratch_floats(const LatentPages& cache) {
    return round_up((kBandHeads + kMaxTileRows) * cache.width(), 1024);
  }

  SpanAttention(const AttendLatents& op, const Step& step, const Band& band, int span, float* scratch)
      : op_(op),
        band_(band),
        tokens_(std::min(kSpanTokens, band.tokens - span * kSpanTokens)),
        pages_(&step.tokens[band.row].chunk->page_tables[op.cache.group][span * kSpanTokens / kPageTokens]),
        pages_left_(ceil_div(band.tokens - span * kSpanTokens, kPageTokens)),
        queries_(scratch),
        keys_(scratch + kBandHeads * op.cache.width()) {}

  void write(Share share) {
    stage_queries();
    for (int page = 0; page * kPageTokens < tokens_; page++) {
      const RowBatches slots(std::min(kPageTokens, tokens_ - page * kPageTokens), kMaxTileRows);
      for (int batch = 0; batch < slots.count; batch++) {
        with_constant<kMaxTileRows>(slots.size(batch), [&]<int kSlots>() { score<kSlots>(page, slots.first(batch)); });
      }
    }
    weigh(share);
    const RowBatches heads(band_.heads, kMaxTileRows);
    for (int dim = 0; dim < op_.cache.rank; dim += kPairLanes) {
      for (int batch = 0; batch < heads.count; batch++) {
        with_constant<kMaxTileRows>(heads.size(batch), [&]<int kHeads>() {
          gather<kHeads>(share, heads.first(batch), dim);
        });
      }
    }
  }

 private:
  // Lays the queries out as [dim][head], so that each head is a lane.
  void stage_queries() {
    const int rank = op_.cache.rank, rotary_dim = op_.cache.rotary_dim;
    if (band_.heads < kBandHeads) std::fill_n(queries_, kBandHeads * op_.cache.width(), 0.f);
    for (int head = 0; head < band_.heads; head++) {
      const float* latent = op_.queries[band_.row] + (band_.first_head + head) * rank;
      const float* rotary = op_.rotary_queries[band_.row] + (band_.first_head + head) * rotary_dim;
      for (int dim = 0; dim < rank; dim++) queries_[dim * kBandHeads + head] = latent[dim];
      for (int dim = 0; dim < rotary_dim; dim++) queries_[(rank + dim) * kBandHeads + head] = rotary[dim];
    }
  }

  static void widen_into(float* __restrict to, const T* __restrict from, int count) {
    for (int i = 0; i < count; i++) to[i] = float(from[i]);
  }

  template <int kSlots>
  [[gnu::noinline]] void score(int page, int first_slot) {
    const LatentPages& cache = op_.cache;
    const int64_t width = cache.width();
    for (int i = 0; i < kSlots; i++) {
      widen_into(keys_ + i * width, cache.latent<T>(pages_[page], first_slot + i), cache.rank);
      widen_into(keys_ + i * width + cache.rank, cache.rotary_key<T>(pages_[page], first_slot + i), cache.rotary_dim);
    }

    // Each batch of slots fetches as large a part of the next page.
    const T* ahead = cache.latent<T>(pages_[std::min(page + 1, pages_left_ - 1)], 0) + first_slot * width;
    const float *queries = queries_, *keys = keys_;
    Floats sums[kSlots][kBandVectors] = {};
    for (int64_t dim = 0; dim < width; dim++, queries += kBandHeads, keys++, ahead += kSlots) {
      __builtin_prefetch(ahead);
      add_outer_product(
          sums, [&](int i) INLINED { return keys[i * width]; },
          [&](int v) INLINED { return load(queries + v * kLanes); });
    }
    UNROLLED for (int i = 0; i < kSlots; i++) {
      float* scores = scores_[page * kPageTokens + first_slot + i];
      UNROLLED for (int v = 0; v < kBandVectors; v++) store(scores + v * kLanes, sums[i][v]);
    }
  }

  // Turns scores into weights.
  void weigh(Share share) {
    for (int head = 0; head < band_.heads; head += kLanes) {
      Floats peaks = broadcast(-kInfinity), totals = {};
      for (int token = 0; token < tokens_; token++) peaks = max(peaks, load(scores_[token] + head));
      for (int token = 0; token < tokens_; token++) {
        const Floats weights = exp2((load(scores_[token] + head) - peaks) * (op_.scale * kLog2E));
        store(scores_[token] + head, weights);
        totals += weights;
      }
      store(share.peaks() + head, peaks);
      store(share.totals() + head, totals);
    }
  }

  // Sums some dimensions of the latents, each times its weight. Lanes past the rank are never read again.
  template <int kHeads>
  [[gnu::noinline]] void gather(Share share, int first_head, int dim) const {
    constexpr bool kWidened = std::is_same_v<T, BFloat16>;
    const int64_t rank = op_.cache.rank;
    const float* weights = scores_[0] + first_head;
    Floats sums[kHeads][2] = {};
    for (int page = 0; page * kPageTokens < tokens_; page++) {
      const T* latent = op_.cache.latent<T>(pages_[page], 0) + dim;
      for (int left = std::min(kPageTokens, tokens_ - page * kPageTokens); left > 0; left--) {
        add_outer_product(
            sums, [&](int i) INLINED { return weights[i]; },
            [&](int v) INLINED { return kWidened ? widen(load<Words>(latent), v) : load(latent + v * kLanes); });
        latent += rank, weights += kBandHeads;
      }
    }
    // Widening gave a vector of even dimensions and one of odd ones.
    UNROLLED for (int i = 0; i < kHeads; i++) {
      float* out = share.sums(first_head + i) + dim;
      store(out, kWidened ? interleave<0>(sums[i][0], sums[i][1]) : sums[i][0]);
      store(out + kLanes, kWidened ? interleave<1>(sums[i][0], sums[i][1]) : sums[i][1]);
    }
  }

  const AttendLatents& op_;
  const Band& band_;
  const int tokens_;
  const int* const pages_;  // From the span's first on.
  const int pages_left_;
  float *const queries_, *const keys_;
  alignas(kLineBytes) float scores_[kSpanTokens][kBandHeads];
};

// Makes one head's result from its band's shares.
void combine(const AttendLatents& op, const Band& band, int head, float* shares) {
  const int rank = op.cache.rank;
  const auto share_of = [&](int span) { return Share{shares + (band.first_share + span) * Share::floats(rank), rank}; };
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
class Wave {
 public:
  Wave(const AttendLatents& op, const Step& step, Pool& pool) : op_(op), step_(step), pool_(pool) {}

  void add(int row, int first_head, int heads) {
    const Band band{row, first_head, heads, step_.tokens[row].position + 1, int(band_of_share_.size())};
    band_of_share_.insert(band_of_share_.end(), band.spans(), bands_.size());
    bands_.push_back(band);
    if (int(band_of_share_.size()) >= kWaveSpans * pool_.threads()) finish();
  }

  void finish() {
    with_stored_type(op_.cache.precision, [&]<class T>() {
      const int64_t own_floats = SpanAttention<T>::scratch_floats(op_.cache), floats = Share::floats(op_.cache.rank);
      float* const scratch = pool_.scratch<float>(pool_.threads() * own_floats + band_of_share_.size() * floats);
      float* const shares = scratch + pool_.threads() * own_floats;
      pool_.for_each(band_of_share_.size(), [&](int share, int thread) {
        const Band& band = bands_[band_of_share_[share]];
        SpanAttention<T>(op_, step_, band, share - band.first_share, scratch + thread * own_floats)
            .write({shares + share * floats, op_.cache.rank});
      });
      for_each_row(pool_, bands_.size() * kBandHeads, [&](int index) {
        const Band& band = bands_[index / kBandHeads];
        if (index % kBandHeads < band.heads) combine(op_, band, index % kBandHeads, shares);
      });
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
  const int heads = op.queries.width / op.cache.rank;
  Wave wave(op, step, pool);
  for (int row = 0; row < step.count(Rows::kTokens); row++) {
    for (int head = 0; head < heads; head += kBandHeads) wave.add(row, head, std::min(kBandHeads, heads - head));
  }
  wave.finish();
}

template <>
void run(const StoreLatents& op, Step& step, Pool& pool) {
  with_stored_type(op.cache.precision, [&]<class T>() {
    for_each_row(pool, step.count(Rows::kTokens), [&](int row) {
      const Step::Token& token = step.tokens[row];
      const int page = token.chunk->page_tables[op.cache.group][token.position / kPageTokens];
      const int slot = token.position % kPageTokens;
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
    products.push_back({step.count(op.rows), x, weight, nullptr, false, out});
  }
  multiply(products, pool);
}

}  // namespace greenroom::KERNEL_PATH
