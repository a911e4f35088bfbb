// The types of a tensor's elements, by the C API's numbers.
#pragma once

#include "onnxruntime.h"

// 0 for a number that is no type. A string counts as its `Text`.
size_t element_bits(int64_t type);
const char *element_name(int64_t type);

// An element of a tensor of strings. `bytes` is null, or ends in a zero that `length` leaves out.
typedef struct {
    char *bytes;
    size_t length;
} Text;
