/* What oxccl offers beyond NCCL and MSCCL. */
#ifndef OXCCL_H_
#define OXCCL_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What ran the last call on `comm`: the base name of a plan file (even if a built-in algorithm did
 * a tail that the plan's chunks do not divide), or "builtin:NAME". The library owns the string. */
const char* oxcclLastAlgorithm(ncclComm_t comm);

#ifdef __cplusplus
}
#endif

#endif
