// One size of one program in one placement, as one thread runs it for its ranks.
#pragma once

#include <barrier>
#include <functional>
#include <span>

#include "ranks.h"

struct Trial {
  const Options& options;
  const Program& program;
  const Values values;
  // Elements in a segment.
  size_t count;
  bool inPlace;
  std::span<const Rank> ranks;
  // Of all threads, which run the same trials in the same order.
  std::barrier<>& barrier;

  // For one call.
  double seconds() const;

  // Makes one call on fresh inputs, and counts the wrong elements.
  size_t check() const;

  // The steps of a check.
  void fill() const;
  void issue() const;
  size_t countWrong() const;

 private:
  size_t segments(Program::Trait wide) const { return program.has(wide) ? values.ranks : 1; }
  Call callOf(const Rank& rank) const;
  double run(const std::function<void()>& calls, int launches, cudaStreamCaptureMode mode) const;
  size_t countWrong(const Rank& rank) const;
};
