// Calls captured in CUDA graphs, one for each rank's stream.
#pragma once

#include <functional>

#include "ranks.h"

class Graphs {
 public:
  Graphs(std::span<const Rank> ranks, cudaStreamCaptureMode mode, const std::function<void()>& calls)
      : ranks_(ranks) {
    for (const Rank& rank : ranks) CHECK(cudaStreamBeginCapture(rank.stream, mode));
    calls();
    std::vector<cudaGraph_t> captured;
    for (const Rank& rank : ranks) CHECK(cudaStreamEndCapture(rank.stream, &captured.emplace_back()));
    for (size_t at = 0; at < ranks.size(); at++) {
      CHECK(cudaSetDevice(ranks[at].device));
      CHECK(cudaGraphInstantiateWithFlags(&graphs_.emplace_back(), captured[at], 0));
      CHECK(cudaGraphDestroy(captured[at]));
      // A first launch would upload it, and could then wait for a GPU on which a peer's is running.
      CHECK(cudaGraphUpload(graphs_[at], ranks[at].stream));
    }
    await(ranks);
  }

  Graphs(const Graphs&) = delete;

  ~Graphs() {
    for (cudaGraphExec_t graph : graphs_) CHECK(cudaGraphExecDestroy(graph));
  }

  void launch() const {
    for (size_t at = 0; at < ranks_.size(); at++) CHECK(cudaGraphLaunch(graphs_[at], ranks_[at].stream));
  }

 private:
  std::span<const Rank> ranks_;
  std::vector<cudaGraphExec_t> graphs_;
};
