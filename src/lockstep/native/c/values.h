// Tensors, sequences and maps. Bindings, runs and the caller share them by counting references.
#pragma once

#include "elements.h"
#include "heap.h"
#include "memory.h"
#include "python.h"

// NumPy's limit.
enum { MOST_AXES = 64 };

// Python reads the fields up to `count`, and those never change.
struct OrtValue {
    // No other value has had it, so Python can recognize it from run to run.
    int64_t serial;
    int64_t kind, element_type;
    Place place;
    size_t rank;
    int64_t *shape;
    // A tensor's elements, a sequence's values, or a map's tensors of keys and of values.
    void *data;
    size_t count;

    size_t nbytes;
    const OrtMemoryInfo *memory;
    References references;
    // With neither of these, a tensor's data is the caller's.
    OrtAllocator *allocator;
    Handle owner;
};

int64_t new_serial(void);
// Without data, and with one reference.
OrtValue *new_value(Kind kind, const int64_t *shape, size_t rank);
// Both accept null.
OrtValue *retain_value(const OrtValue *value);
void ReleaseValue(OrtValue *value);

static inline bool is_container(const OrtValue *value) {
    return value->kind == KIND_SEQUENCE || value->kind == KIND_MAP;
}

static inline OrtValue *item_of(const OrtValue *container, size_t index) {
    return ((OrtValue **)container->data)[index];
}
