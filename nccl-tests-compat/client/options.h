// The command line, whose flags mean what they do in nccl-tests.
#pragma once

#include <vector>

#include "check.h"
#include "programs.h"
#include "values.h"

struct Options {
  enum Registration { kNone, kLocal, kWindow };

  std::vector<Program> programs;
  std::vector<Type> types;
  std::vector<Operator> operators;
  int threads = 1;
  int ranksPerThread = 1;
  size_t minBytes = 8;
  size_t maxBytes = 32 << 10;
  size_t factor = 2;
  int warmUps = 1;
  int iterations = 20;
  int callsPerGroup = 1;
  int graphLaunches = 0;
  size_t misalignment = 0;  // in elements
  int root = 0;
  int registration = kNone;

  static Options parse(int count, char** arguments);

  int ranks() const { return threads * ranksPerThread; }
};

template <typename T>
const T& named(const std::vector<T>& all, std::string_view name) {
  std::string known;
  for (const T& one : all) {
    if (one.name == name) return one;
    known += ' ' + std::string(one.name);
  }
  fail("'" + std::string(name) + "' is none of:" + known);
}
