// Causal attention over paged KV. A thread takes one KV head and one run of rows, whose queries share each load.
//
// A query's keys are cut into spans at fixed absolute positions. Each span gets a softmax of its own, and these are
// merged in order, so it makes no difference which thread did a span. A query multiplies exactly the values that it
// may see, so neither its neighbours nor the rest of a page can change its result.
#include "kernels.h"
#include "tile.h"

namespace greenroom::KERNEL_PATH {
namespace {

constexpr int kSpanTokens = 256;
constexpr int kLookAheadPages = 2;
constexpr int kPairLanes = 2 * kLanes;  // One load of bfloat16 values fills two vectors.

// A query's share of some spans is its weighted sum of values, followed by this.
struct alignas(sizeof(Floats)) Softmax {
  float peak, total;
};

int group_size_of(const Attend& op) { return op.queries.width / (op.cache.heads * op.cache.head_dim); }
int share_floats_of(const Attend& op) { return round_up(op.cache.head_dim, kPairLanes) + kLanes; }

int spans_of(const Step& step, Step::Run run) {
  return ceil_div(step.tokens[run.first_row].position + run.rows, kSpanTokens);
}

template <class T>
class HeadAttention {
 public:
  static int64_t scratch_floats(const Attend& op) {
    return round_up(3 * Step::kMaxRunRows * group_size_of(op) * share_floats_of(op), 1024);
  }

  HeadAttention(const Attend& op, const Step& step, Step::Run run, int head, float* scratch)
      : op_(op),
        head_(head),
        head_dim_(op.cache.head_dim),
        padded_dim_(round_up(head_dim_, kPairLanes)),
        share_floats_(share_floats_of(op)),
        group_size_(group_size_of(op)),
        first_row_(run.first_row),
        first_position_(step.tokens[run.first_row].position),
        page_table_(step.tokens[run.first_row].chunk->page_tables[op.cache.group].data()),
        last_page_((first_position_ + run.rows - 1) / kPageTokens),
        batches_(run.rows * group_size_, kMaxTileRows),
        span_floats_(batches_.rows * share_floats_),
        merged_(scratch),
        latest_(scratch + span_floats_),
        staged_(reinterpret_cast<Factor<T>*>(scratch + 2 * span_floats_)) {
    for (int batch = 0; batch < batches_.count; batch++) {
      const int first = batches_.first(batch);
      const auto query_at = [&](int i) { return slice_of(op_.queries, first + i); };
      stage<T>(batches_.size(batch), head_dim_, query_at, staged_ + first * head_dim_);
    }
  }

  // Writes each query's share of the span that starts at this position.
  void attend_span(int span, float* shares) {
    for (int batch = 0; batch < batches_.count; batch++) {
      const int first = batches_.first(batch);
      with_constant<kMaxTileRows>(batches_.size(batch), [&]<int kQueries>() {
        attend_batch<kQueries>(first, span, shares + first * share_floats_);
      });
    }
  }

  // `prepared` has the shares of every span, or is null if they are still to be computed.
  void finish(float* prepared) {
    float* const merged = prepared ? prepared : merged_;
    if (!prepared) attend_span(0, merged);
    for (int span = kSpanTokens; span <= last_page_ * kPageTokens; span += kSpanTokens) {
      float* const shares = prepared ? prepared + int64_t{span} / kSpanTokens * span_floats_ : latest_;
      if (!prepared) attend_span(span, shares);
      for (int query = 0; query < batches_.rows; query++) {
        if (visible_tokens(query, span) > 0) merge(merged + query * share_floats_, shares + query * share_floats_);
      }
    }
    for (int query = 0; query < batches_.rows; query++) write_out(merged + query * share_floats_, query);
  }

 private:
  Softmax& softmax_of(float* share) const { return *reinterpret_cast<Softmax*>(share + padded_dim_); }

  // Queries are numbered by row, and within a row by head.
  float* slice_of(const Activations& rows, int query) const {
    return rows[first_row_ + query / group_size_] + (head_ * group_size_ + query % group_size_) * head_dim_;
  }

  int visible_tokens(int query, int span) const {
    return std::clamp(first_position_ + query / group_size_ + 1 - span, 0, kSpanTokens);
  }

  // Past the end these give the last page again, for a tile or a prefetch that overshoots.
  const T* keys_of(int page) const { return op_.cache.keys<T>(page_table_[std::min(page, last_page_)], head_); }
  const T* values_of(int page) const { return op_.cache.values<T>(page_table_[std::min(page, last_page_)], head_); }

  template <int kQueries>
  void attend_batch(int first, int span, float* shares) {
    int visible[kQueries];
    for (int i = 0; i < kQueries; i++) visible[i] = visible_tokens(first + i, span);
    score<kQueries>(first, span, visible[kQueries - 1]);
    for (int i = 0; i < kQueries; i++) softmax_of(shares + i * share_floats_) = weigh(scores_[i], visible[i]);
    gather<kQueries>(shares, scores_, span, 0, visible[0]);
    for (int i = 1; i < kQueries; i++) gather<1>(shares + i * share_floats_, scores_ + i, span, visible[0], visible[i]);
  }

  // Scores whole pages. What lands beyond a query's own tokens may be anything, NaN included.
  template <int kQueries>
  [[gnu::noinline]] void score(int first, int span, int tokens) {
    constexpr int kPages = panels_that_fit(kQueries);
    const Factor<T>* queries = staged_ + first * head_dim_;
    const int64_t lines = head_dim_ / kLineInputs<T>;
    for (int token = 0; token < tokens; token += kPages * kPageTokens) {
      const int page = (span + token) / kPageTokens;
      const T *keys[kPages], *ahead[kPages];
      UNROLLED for (int p = 0; p < kPages; p++) {
        keys[p] = keys_of(page + p);
        ahead[p] = values_of(page + p + kLookAheadPages);
      }

      Floats sums[kQueries][kPages * kPanelVectors] = {};
      for (int64_t line = 0; line < lines; line++) {
        UNROLLED for (int p = 0; p < kPages; p++) {  // Values and then keys, in the order in which they lie.
          __builtin_prefetch(ahead[p] + 2 * line * kLineElements<T>);
          __builtin_prefetch(ahead[p] + (2 * line + 1) * kLineElements<T>);
        }
        add_line(sums, keys, line, queries + line * kQueries * kLineInputs<T>);
      }
      UNROLLED for (int i = 0; i < kQueries; i++) {
        UNROLLED for (int v = 0; v < kPages * kPanelVectors; v++) store(scores_[i] + token + v * kLanes, sums[i][v]);
      }
    }
  }

  // Turns scores into weights.
  Softmax weigh(float* scores, int tokens) const {
    const int padded = round_up(tokens, kPairLanes);
    std::fill(scores + tokens, scores + padded, -kInfinity);
    Floats peaks = broadcast(-kInfinity);
    for (int i = 0; i < padded; i += kPairLanes) peaks = max(peaks, max(load(scores + i), load(scores + i + kLanes)));
    const float peak = max_of(peaks), scale = op_.scale * kLog2E;

    Floats totals = {};
    for (int i = 0; i < padded; i += kLanes) {
      const Floats weights = exp2((load(scores + i) - peak) * scale);
      store(scores + i, weights);
      totals += weights;
    }
    return {peak, sum_of(totals)};
  }

  void merge(float* into, float* from) const {
    const Softmax first = softmax_of(into), second = softmax_of(from);
    const float peak = std::max(first.peak, second.peak);
    const Floats shrink = exp2(Floats{first.peak - peak, second.peak - peak} * (op_.scale * kLog2E));
    for (int i = 0; i < padded_dim_; i += kLanes) {
      store(into + i, load(into + i) * shrink[0] + load(from + i) * shrink[1]);
    }
    softmax_of(into) = {peak, first.total * shrink[0] + second.total * shrink[1]};
  }

  // Adds the values of the span's tokens from `begin` to `end`, each times its weight. Sums start at token 0.
  template <int kQueries>
  void gather(float* shares, const float (*weights)[kSpanTokens], int span, int begin, int end) {
    if (begin == end && begin > 0) return;
    constexpr int kVectors = std::min<int>(std::bit_floor<unsigned>(kAccumulators / kQueries), 64 / kLanes);
    int dim = 0;
    for (; dim + kVectors * kLanes <= padded_dim_; dim += kVectors * kLanes) {
      gather_dims<kQueries, kVectors>(shares, weights, span, begin, end, dim);
    }
    for (; dim < padded_dim_; dim += kPairLanes) gather_dims<kQueries, 2>(shares, weights, span, begin, end, dim);
  }

  template <int kQueries, int kVectors>
  [[gnu::noinline]] void gather_dims(float* shares, const float (*weights)[kSpanTokens], int span, int begin, int end,
                                     int dim) {
    const int64_t head_dim = head_dim_, stride = share_floats_;
    float* saved = shares + dim;
    Floats sums[kQueries][kVectors];
    UNROLLED for (int i = 0; i < kQueries; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) sums[i][v] = begin ? load(saved + i * stride + v * kLanes) : Floats{};
    }
    for (uint64_t token = begin; token < uint64_t(end);) {
      const T* values = values_of((span + token) / kPageTokens) + token % kPageTokens * head_dim + dim;
      const uint64_t page_end = std::min<uint64_t>(end, (token / kPageTokens + 1) * kPageTokens);
      for (; token < page_end; token++, values += head_dim) {
        add_outer_product(
            sums, [&](int i) INLINED { return weights[i][token]; },
            [&](int v) INLINED { return value_vector(values, v); });
      }
    }
    UNROLLED for (int i = 0; i < kQueries; i++) {
      UNROLLED for (int v = 0; v < kVectors; v++) store(saved + i * stride + v * kLanes, sums[i][v]);
    }
  }

  // Widening gives a vector of even dimensions and one of odd ones. Sums stay in that order until they are written.
  INLINED static Floats value_vector(const T* values, int v) {
    if constexpr (std::is_same_v<T, BFloat16>) return widen(load<Words>(values + v / 2 * kPairLanes), v % 2);
    return load(values + v * kLanes);
  }

  void write_out(float* share, int query) const {
    float* out = slice_of(op_.out, query);
    const float reciprocal = 1 / softmax_of(share).total;
    for (int dim = 0; dim < head_dim_; dim += kPairLanes) {
      const Floats first = load(share + dim) * reciprocal, second = load(share + dim + kLanes) * reciprocal;
      constexpr bool kWidened = std::is_same_v<T, BFloat16>;
      store_up_to(head_dim_ - dim, out + dim, kWidened ? interleave<0>(first, second) : first);
      store_up_to(head_dim_ - dim - kLanes, out + dim + kLanes, kWidened ? interleave<1>(first, second) : second);
    }
  }

  const Attend& op_;
  const int head_, head_dim_, padded_dim_, share_floats_, group_size_, first_row_, first_position_;
  const int* const page_table_;
  const int last_page_;
  const RowBatches batches_;
  const int span_floats_;
  float *const merged_, *const latest_;
  Factor<T>* const staged_;
  alignas(kLineBytes) float scores_[kMaxTileRows][kSpanTokens];
};

// A run that would keep one thread busy while the others wait has its spans done first, as tiles of their own.
struct Split {
  struct Tile {
    int run, span;
    int64_t offset;
  };

  Split(const Attend& op, const Step& step, int threads) : offsets(step.runs.size(), -1) {
    int64_t work = 0;
    for (const Step::Run& run : step.runs) work += op.cache.heads * run.rows * spans_of(step, run);
    for (int index = 0; index < int(step.runs.size()); index++) {
      const Step::Run run = step.runs[index];
      const int64_t spans = spans_of(step, run);
      if (threads == 1 || spans == 1 || 8 * threads * run.rows * spans < work) continue;
      // A chunk has only one run that isn't full, which bounds the memory for shares by a part of the cache's.
      if (run.rows == Step::kMaxRunRows) continue;
      offsets[index] = head_floats;
      for (int span = 0; span < spans; span++) {
        tiles.push_back({index, span * kSpanTokens, head_floats});
        head_floats += run.rows * group_size_of(op) * share_floats_of(op);
      }
    }
  }

  std::vector<Tile> tiles;       // For each head.
  std::vector<int64_t> offsets;  // Where each run's shares lie among a head's, or -1.
  int64_t head_floats = 0;
};

}  // namespace

void run(const Attend& op, Step& step, Pool& pool) {
  with_stored_type(op.cache.precision, [&]<class T>() {
    const Split split(op, step, pool.threads());
    const int64_t floats = HeadAttention<T>::scratch_floats(op);
    float* scratch = pool.scratch<float>(floats * pool.threads() + op.cache.heads * split.head_floats);
    const auto shares_of = [&](int head) { return scratch + floats * pool.threads() + head * split.head_floats; };

    const int spans = split.tiles.size(), runs = step.runs.size();
    pool.for_each(op.cache.heads * spans, [&](int tile, int thread) {
      const auto [run, span, offset] = split.tiles[tile % spans];
      const int head = tile / spans;
      HeadAttention<T>(op, step, step.runs[run], head, scratch + thread * floats)
          .attend_span(span, shares_of(head) + offset);
    });
    // Runs of one head are neighbours, so that the pages that they have in common are still in cache.
    pool.for_each(op.cache.heads * runs, [&](int tile, int thread) {
      const int run = tile % runs, head = tile / runs;
      HeadAttention<T>(op, step, step.runs[run], head, scratch + thread * floats)
          .finish(split.offsets[run] < 0 ? nullptr : shares_of(head) + split.offsets[run]);
    });
  });
}

}  // namespace greenroom::KERNEL_PATH
