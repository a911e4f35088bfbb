// Making tensors, and reaching their elements. Types below eight bits are packed.
#pragma once

#include "values.h"

OrtStatus *CreateTensorAsOrtValue(OrtAllocator *allocator, const int64_t *shape, size_t rank,
                                  int type, OrtValue **out);
OrtStatus *CreateTensorWithDataAsOrtValue(const OrtMemoryInfo *memory, void *data, size_t nbytes,
                                          const int64_t *shape, size_t rank, int type,
                                          OrtValue **out);
// Over memory that a Python object holds. It takes over `owner`.
OrtValue *adopt_tensor(int type, const int64_t *shape, size_t rank, Place place, void *data,
                       Handle owner);

OrtStatus *require_tensor(const OrtValue *value);
OrtStatus *require_shape(const int64_t *shape, size_t rank);
bool has_shape(const OrtValue *tensor, const int64_t *shape, size_t rank);
