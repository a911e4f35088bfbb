// lockstep's allocators, and results that go into memory from the caller's.
#pragma once

#include "memory.h"

// Only for the `allocator` of an OrtMemoryInfo.
OrtAllocator allocator_for(Place place);

// The block is not null even if it is empty.
OrtStatus *allocate_with(OrtAllocator *allocator, size_t nbytes, void **out);
OrtStatus *give_text(OrtAllocator *allocator, const char *text, char **out);
