// Tensors of strings.
#pragma once

#include "values.h"

// Replaces an element by `length` bytes, which are copied unless `bytes` is null.
OrtStatus *set_string(OrtValue *tensor, size_t index, const char *bytes, size_t length);
// All of them empty, in lockstep's own memory.
OrtStatus *new_strings(const int64_t *shape, size_t rank, OrtValue **out);
