#include "values.h"

#include <stdlib.h>
#include <string.h>

#include "status.h"

int64_t new_serial(void) {
    static _Atomic int64_t last;
    return ++last;
}

OrtValue *new_value(Kind kind, const int64_t *shape, size_t rank) {
    OrtValue *value = zeroed(1, sizeof(OrtValue) + rank * sizeof *shape);
    value->serial = new_serial();
    value->kind = kind;
    value->place = HOST;
    value->rank = rank;
    value->shape = (int64_t *)(value + 1);
    if (rank) memcpy(value->shape, shape, rank * sizeof *shape);
    atomic_init(&value->references, 1);
    return value;
}

OrtValue *retain_value(const OrtValue *value) {
    OrtValue *shared = (OrtValue *)value;
    if (shared) add_reference(&shared->references);
    return shared;
}

void ReleaseValue(OrtValue *value) {
    if (!value || !was_last_reference(&value->references)) return;
    if (is_container(value)) {
        for (size_t i = 0; i < value->count; i++) ReleaseValue(item_of(value, i));
        free(value->data);
    } else if (value->element_type == ELEMENT_STRING) {
        for (size_t i = 0; i < value->count; i++) free(((Text *)value->data)[i].bytes);
    }
    if (value->allocator) value->allocator->Free(value->allocator, value->data);
    release_later(value->owner);
    free(value);
}

OrtStatus *GetValueType(const OrtValue *value, int *out) {
    REQUIRE(value, out);
    *out = (int)value->kind;
    return NULL;
}

OrtStatus *HasValue(const OrtValue *value, int *out) {
    REQUIRE(value, out);
    *out = value->kind != KIND_NOTHING;
    return NULL;
}

OrtStatus *IsTensor(const OrtValue *value, int *out) {
    REQUIRE(value, out);
    *out = value->kind == KIND_TENSOR;
    return NULL;
}

OrtStatus *IsSparseTensor(const OrtValue *value, int *out) {
    REQUIRE(value, out);
    *out = false;
    return NULL;
}
