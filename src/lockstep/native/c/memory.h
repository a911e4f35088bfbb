// Kinds of memory, each with its allocator. They live for ever, so nothing has to own one.
#pragma once

#include "onnxruntime.h"

// Where memory is: a GPU's number, or one of these.
typedef int64_t Place;
enum { HOST = -1, NOWHERE = -2 };

typedef struct {
    const char *name;
    int allocator_type, id, memory_type, device_type, device_memory_type;
    uint32_t vendor;
} MemoryDescription;

struct OrtMemoryInfo {
    // First, so that the allocator's functions can find the rest.
    OrtAllocator allocator;
    MemoryDescription is;
    // NOWHERE for a device that lockstep does not have.
    Place place;
    OrtMemoryInfo *next;
};

OrtMemoryInfo *memory_at(Place place);
OrtStatus *require_usable(const OrtMemoryInfo *memory);
