#include "trial.h"

#include <algorithm>
#include <chrono>

#include "check.h"
#include "graphs.h"

using enum Program::Trait;

namespace {

template <typename Calls>
void groupedIf(bool grouped, Calls calls) {
  if (grouped) CHECK(ncclGroupStart());
  calls();
  if (grouped) CHECK(ncclGroupEnd());
}

}  // namespace

Call Trial::callOf(const Rank& rank) const {
  const Type& type = values.type;
  auto start = [&](void* buffer) {
    return static_cast<char*>(buffer) + options.misalignment * type.bytes;
  };
  Call call{start(rank.buffers[inPlace]), start(rank.buffers[1]), count, type.bytes, type.id,
            values.op, options.root, rank.index, values.ranks, rank.comm, rank.stream};
  // The narrower buffer is this rank's segment of the wider.
  if (inPlace && program.has(kWideInput) != program.has(kWideOutput)) {
    (program.has(kWideInput) ? call.recv : call.send) += rank.index * call.segmentBytes();
  }
  return call;
}

void Trial::fill() const {
  for (const Rank& rank : ranks) {
    Call call = callOf(rank);
    Bytes input = values.input(rank.index, segments(kWideInput) * count);
    size_t outputBytes = segments(kWideOutput) * call.segmentBytes();
    CHECK(cudaSetDevice(rank.device));
    CHECK(cudaMemsetAsync(call.recv, kPoison, outputBytes, rank.stream));
    CHECK(cudaMemcpyAsync(call.send, input.data(), input.size(), cudaMemcpyHostToDevice, rank.stream));
    CHECK(cudaStreamSynchronize(rank.stream));
  }
}

// As in nccl-tests, a rank's device is not made current, and an operator is destroyed before the
// group that uses it ends.
void Trial::issue() const {
  groupedIf(ranks.size() > 1, [&] {
    for (const Rank& rank : ranks) {
      Call call = callOf(rank);
      if (values.op == kPreMulSum) {
        double scalar;
        values.type.store(Values::scalar(rank.index), &scalar);
        CHECK(ncclRedOpCreatePreMulSum(&call.op, &scalar, call.type, ncclScalarHostImmediate, rank.comm));
      }
      program.issue(call);
      if (values.op == kPreMulSum) CHECK(ncclRedOpDestroy(call.op, rank.comm));
    }
  });
}

// Makes the calls, or with `launches` replays them that often, and gives the seconds that this took.
double Trial::run(const std::function<void()>& calls, int launches, cudaStreamCaptureMode mode) const {
  std::optional<Graphs> graphs;
  if (launches > 0) graphs.emplace(ranks, mode, calls);

  // Between the barriers, no thread does what could wait for a GPU that it shares with another.
  barrier.arrive_and_wait();
  auto started = std::chrono::steady_clock::now();
  if (launches == 0) calls();
  for (int launch = 0; launch < launches; launch++) graphs->launch();
  await(ranks);
  std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  barrier.arrive_and_wait();
  return elapsed.count();
}

double Trial::seconds() const {
  auto repeat = [&](int iterations) {
    for (int iteration = 0; iteration < iterations; iteration++) {
      groupedIf(options.callsPerGroup > 1, [&] {
        for (int call = 0; call < options.callsPerGroup; call++) issue();
      });
    }
  };
  auto mode = cudaStreamCaptureModeThreadLocal;
  run([&] { repeat(options.warmUps); }, 0, mode);
  double total = run([&] { repeat(options.iterations); }, options.graphLaunches, mode);
  return total / options.iterations / options.callsPerGroup / std::max(options.graphLaunches, 1);
}

size_t Trial::check() const {
  fill();
  // Out of place, a call gives the same result however often it is made.
  int calls = inPlace ? 1 : options.callsPerGroup;
  auto issueAll = [&] {
    groupedIf(calls > 1, [&] {
      for (int call = 0; call < calls; call++) issue();
    });
  };
  auto mode = options.threads > 1 ? cudaStreamCaptureModeThreadLocal : cudaStreamCaptureModeGlobal;
  run(issueAll, std::min(options.graphLaunches, 1), mode);
  return countWrong();
}

size_t Trial::countWrong() const {
  size_t wrong = 0;
  for (const Rank& rank : ranks) wrong += countWrong(rank);
  return wrong;
}

size_t Trial::countWrong(const Rank& rank) const {
  if (program.has(kRootReceives) && rank.index != options.root) return 0;
  Call call = callOf(rank);
  Bytes output(segments(kWideOutput) * call.segmentBytes());
  CHECK(cudaSetDevice(rank.device));
  CHECK(cudaMemcpyAsync(output.data(), call.recv, output.size(), cudaMemcpyDeviceToHost, rank.stream));
  CHECK(cudaStreamSynchronize(rank.stream));

  size_t wrong = 0;
  for (size_t segment = 0; segment < segments(kWideOutput); segment++) {
    Origin origin = program.origin(call, segment);
    const unsigned char* start = &output[segment * call.segmentBytes()];
    wrong += values.countWrong(start, origin.count, origin.rank, origin.segment * count);
    for (size_t at = origin.count; at < count; at++) {
      const unsigned char* element = start + at * call.elementBytes;
      wrong += size_t(std::count(element, element + call.elementBytes, kPoison)) != call.elementBytes;
    }
  }
  return wrong;
}
