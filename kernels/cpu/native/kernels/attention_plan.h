// How one attention is shared among threads. It decides the speed and never a bit of the result.
#pragma once

#include <numeric>

#include "kernels.h"

namespace greenroom::KERNEL_PATH {

constexpr int kSpanTokens = 256, kSpanPages = kSpanTokens / kPageTokens;
constexpr int kTeamRows = 8;

// A run is neighbouring rows of one chunk. Those with horizons come by the hundred and often have one query for each KV
// head, so it takes more of them to fill whole tiles and to pay for fetching the pages.
inline int most_run_rows(int group_size) { return std::max(kTeamRows, 48 / group_size); }

struct Range {
  int begin, end;

  int size() const { return end - begin; }
};

// Rows that read the same pages, and so can share each load: a run, or sequences with a prefix in common.
struct Team {
  std::span<const int> rows;
  const int* table;
  Range pages;

  Range spans() const { return {pages.begin / kSpanPages, int(ceil_div(pages.end, kSpanPages))}; }

  Range pages_in(int span) const {
    return {std::max(pages.begin, span * kSpanPages), std::min(pages.end, (span + 1) * kSpanPages)};
  }
};

// A run is usually done whole by one thread. Its spans are done ahead, each as a tile of its own, if it would keep that
// thread busy while the others wait, or if other sequences have the same pages there.
class AttentionPlan {
 public:
  AttentionPlan(const KVPages& cache, int group_size, const Step& step, int threads)
      : step_(step), rows_(step.tokens.size()) {
    std::iota(rows_.begin(), rows_.end(), 0);
    int64_t work = 0;
    for (int first_row = 0, rows; first_row < int(rows_.size()); first_row += rows) {
      const Step::Token& token = step.tokens[first_row];
      const int most_rows = token.chunk->horizons.empty() ? kTeamRows : most_run_rows(group_size);
      rows = std::min<int>(most_rows, token.rows_after() + 1);
      const Range pages{cache.first_visible(token.position) / kPageTokens,
                        cache.last_visible(step.tokens[first_row + rows - 1].horizon()) / kPageTokens + 1};
      runs.push_back({{&rows_[first_row], size_t(rows)}, token.chunk->page_tables[cache.group].data(), pages});
      work += cache.heads * rows * runs.back().spans().size();
    }
    first_shares_.resize(rows_.size());
    if (cache.reach == Reach::kFull) share_prefixes();
    for (const Team& run : runs) {
      const int64_t rows = run.rows.size(), spans = run.spans().size();
      // A chunk has only one run that is this short, which bounds the memory for shares by a part of the cache's.
      if (threads == 1 || spans == 1 || rows >= kTeamRows || is_ahead(run)) continue;
      if (8 * threads * rows * spans < work) continue;
      reserve_shares(run);
      for (int span = run.spans().begin; span < run.spans().end; span++) add_span(run, run.rows, span);
    }
  }

  bool is_ahead(const Team& run) const { return first_shares_[run.rows[0]].has_value(); }

  // Where a row's share of a span that is done ahead lies, among a head's.
  int64_t share_index(int row, int span) const { return *first_shares_[row] + span; }

  std::vector<Team> ahead, runs;  // Each team that is ahead has one span.
  int64_t shares = 0;             // For each head.

 private:
  void share_prefixes() {
    std::vector<const Team*> alike;
    for (const Team& run : runs) {
      if (run.rows.size() == 1 && whole_spans(run) > 0) alike.push_back(&run);
    }
    std::ranges::sort(alike, [](const Team* a, const Team* b) {
      return std::lexicographical_compare(a->table, a->table + a->pages.end, b->table, b->table + b->pages.end);
    });
    for (const Team* run : alike) sorted_rows_.push_back(run->rows[0]);
    for (int first = 0, count; first < int(alike.size()); first += count) {
      count = count_alike(std::span(alike).subspan(first), 0);
      if (count > 1) add_team(std::span(alike).subspan(first, count), &sorted_rows_[first]);
    }
  }

  // These begin alike, and may part at any later span.
  void add_team(std::span<const Team* const> members, const int* rows) {
    int spans = 0;
    for (const Team* run : members) reserve_shares(*run), spans = std::max(spans, run->spans().end);
    for (int span = 0; span < spans; span++) {
      for (size_t first = 0, count; first < members.size(); first += count) {
        count = count_alike(members.subspan(first), span);
        if (span < members[first]->spans().end) add_span(*members[first], {rows + first, count}, span);
      }
    }
  }

  // How many runs, the first included, see all of the same pages in a span.
  int count_alike(std::span<const Team* const> sorted, int span) const {
    const auto pages_of = [&](const Team* run) { return std::span(run->table + span * kSpanPages, kSpanPages); };
    int count = 1;
    while (count < std::min<int>(sorted.size(), kTeamRows) &&
           span < std::min(whole_spans(*sorted[0]), whole_spans(*sorted[count])) &&
           std::ranges::equal(pages_of(sorted[0]), pages_of(sorted[count]))) {
      count++;
    }
    return count;
  }

  int whole_spans(const Team& run) const { return (step_.tokens[run.rows[0]].position + 1) / kSpanTokens; }

  void reserve_shares(const Team& run) {
    for (const int row : run.rows) first_shares_[row] = shares - run.spans().begin, shares += run.spans().size();
  }

  void add_span(const Team& run, std::span<const int> rows, int span) {
    ahead.push_back({rows, run.table, run.pages_in(span)});
  }

  const Step& step_;
  std::vector<int> rows_, sorted_rows_;  // What the teams' rows point into.
  std::vector<std::optional<int64_t>> first_shares_;
};

}  // namespace greenroom::KERNEL_PATH
