// Inputs whose reduction does not depend on its order, and the results that they must give.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

using Bytes = std::vector<unsigned char>;

// What a buffer holds where nothing has been stored. No result has this in all its bytes.
constexpr unsigned char kPoison = 0xff;

struct Type {
  std::string_view name;
  ncclDataType_t id;
  size_t bytes;
  bool isFloat;
  // It holds every whole number up to this.
  unsigned exact;
  void (*store)(double value, void* to);
  double (*load)(const void* from);
};

struct Operator {
  std::string_view name;
  ncclRedOp_t id;
};

// Stands for the operator that ncclRedOpCreatePreMulSum makes for each call.
constexpr ncclRedOp_t kPreMulSum = ncclNumOps;

extern const std::vector<Type> kTypes;
extern const std::vector<Operator> kOperators;

struct Values {
  const Type& type;
  ncclRedOp_t op;
  int ranks;
  // Differs between checks, so that an earlier result does not pass for this one.
  unsigned seed;

  static double scalar(int rank) { return 1 + rank % 2; }

  Bytes input(int rank, size_t count) const;

  // Compares with the input of `source`, or else the reduction of all, from the element `start`.
  size_t countWrong(const unsigned char* output, size_t count, std::optional<int> source,
                    size_t start) const;

 private:
  double element(int rank, size_t index) const;
  double reduced(size_t index) const;
  int terms() const;
  double tolerance() const;
};
