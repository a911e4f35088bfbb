#include "tensors.h"

#include <inttypes.h>
#include <string.h>

#include "allocators.h"
#include "status.h"

// As for any tensor in lockstep. Below this, no count of bits overflows.
#define MOST_ELEMENTS ((uint64_t)1 << 48)

OrtStatus *require_tensor(const OrtValue *value) {
    if (value->kind == KIND_TENSOR) return NULL;
    return invalid("The value is not a tensor. GetValueType tells what it is.");
}

OrtStatus *require_shape(const int64_t *shape, size_t rank) {
    if (rank > MOST_AXES)
        return invalid("A tensor has at most %d dimensions, not %zu.", MOST_AXES, rank);
    return rank && !shape ? invalid("The shape of %zu dimensions is null.", rank) : NULL;
}

bool has_shape(const OrtValue *tensor, const int64_t *shape, size_t rank) {
    return tensor->rank == rank && (!rank || !memcmp(tensor->shape, shape, rank * sizeof *shape));
}

static OrtStatus *require_possible(int type, const int64_t *shape, size_t rank) {
    if (!element_bits(type)) return invalid("%d is not the number of an element type.", type);
    TRY(require_shape(shape, rank));
    uint64_t count = 1;
    for (size_t axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0)
            return invalid("Dimension %zu of the tensor is %" PRId64 ". Give its actual size.",
                           axis, shape[axis]);
        if (__builtin_mul_overflow(count, shape[axis] ? shape[axis] : 1, &count) ||
            count > MOST_ELEMENTS)
            return invalid("No tensor may have more than %" PRIu64 " elements. Check the shape.",
                           MOST_ELEMENTS);
    }
    return NULL;
}

static OrtValue *new_tensor(int type, const int64_t *shape, size_t rank,
                            const OrtMemoryInfo *memory) {
    OrtValue *tensor = new_value(KIND_TENSOR, shape, rank);
    tensor->element_type = type;
    tensor->memory = memory;
    tensor->place = memory->place;
    tensor->count = 1;
    for (size_t axis = 0; axis < rank; axis++) tensor->count *= (size_t)shape[axis];
    tensor->nbytes = (tensor->count * element_bits(type) + 7) / 8;
    return tensor;
}

OrtValue *adopt_tensor(int type, const int64_t *shape, size_t rank, Place place, void *data,
                       Handle owner) {
    OrtValue *tensor = new_tensor(type, shape, rank, memory_at(place));
    tensor->data = data;
    tensor->owner = owner;
    return tensor;
}

OrtStatus *CreateTensorAsOrtValue(OrtAllocator *allocator, const int64_t *shape, size_t rank,
                                  int type, OrtValue **out) {
    REQUIRE(allocator, out);
    const OrtMemoryInfo *memory = allocator->Info(allocator);
    REQUIRE(memory);
    TRY(require_usable(memory));
    TRY(require_possible(type, shape, rank));
    if (type == ELEMENT_STRING && memory->place != HOST)
        return invalid("A tensor of strings needs an allocator of the host's memory.");

    OrtValue *tensor = new_tensor(type, shape, rank, memory);
    OrtStatus *status = allocate_with(allocator, tensor->nbytes, &tensor->data);
    if (status) {
        tensor->count = 0;
        ReleaseValue(tensor);
        return status;
    }
    tensor->allocator = allocator;
    if (type == ELEMENT_STRING) memset(tensor->data, 0, tensor->nbytes);
    *out = tensor;
    return NULL;
}

OrtStatus *CreateTensorWithDataAsOrtValue(const OrtMemoryInfo *memory, void *data, size_t nbytes,
                                          const int64_t *shape, size_t rank, int type,
                                          OrtValue **out) {
    REQUIRE(memory, out);
    TRY(require_usable(memory));
    TRY(require_possible(type, shape, rank));
    if (type == ELEMENT_STRING)
        return invalid("Strings cannot lie in the caller's buffer. Use CreateTensorAsOrtValue "
                       "and FillStringTensor.");

    OrtValue *tensor = new_tensor(type, shape, rank, memory);
    size_t available = data ? nbytes : 0;
    if (available < tensor->nbytes) {
        OrtStatus *status = invalid("A tensor of %zu elements of %s needs %zu bytes, but its "
                                    "buffer has %zu. Check the shape and the buffer's length.",
                                    tensor->count, element_name(type), tensor->nbytes, available);
        ReleaseValue(tensor);
        return status;
    }
    tensor->data = data;
    *out = tensor;
    return NULL;
}

OrtStatus *CreateTensorWithDataAndDeleterAsOrtValue(OrtAllocator *deleter, void *data,
                                                    size_t nbytes, const int64_t *shape,
                                                    size_t rank, int type, OrtValue **out) {
    REQUIRE(deleter, out);
    const OrtMemoryInfo *memory = deleter->Info(deleter);
    TRY(CreateTensorWithDataAsOrtValue(memory, data, nbytes, shape, rank, type, out));
    (*out)->allocator = deleter;
    return NULL;
}

static OrtStatus *require_numbers(const OrtValue *value) {
    TRY(require_tensor(value));
    if (value->element_type != ELEMENT_STRING) return NULL;
    return invalid("The tensor holds strings. Read them with GetStringTensorContent.");
}

OrtStatus *GetTensorMutableData(OrtValue *value, void **out) {
    REQUIRE(value, out);
    TRY(require_numbers(value));
    *out = value->data;
    return NULL;
}

OrtStatus *GetTensorData(OrtValue *value, void **out) { return GetTensorMutableData(value, out); }

OrtStatus *GetTensorSizeInBytes(const OrtValue *value, size_t *out) {
    REQUIRE(value, out);
    TRY(require_numbers(value));
    *out = value->nbytes;
    return NULL;
}

OrtStatus *GetTensorMemoryInfo(const OrtValue *value, const OrtMemoryInfo **out) {
    REQUIRE(value, out);
    TRY(require_tensor(value));
    *out = value->memory;
    return NULL;
}

OrtStatus *GetTensorElementTypeAndShapeDataReference(const OrtValue *value, int *type,
                                                     const int64_t **shape, size_t *rank) {
    REQUIRE(value, type, shape, rank);
    TRY(require_tensor(value));
    *type = (int)value->element_type;
    *shape = value->rank ? value->shape : NULL;
    *rank = value->rank;
    return NULL;
}

OrtStatus *TensorAt(OrtValue *value, const int64_t *indices, size_t count, void **out) {
    REQUIRE(value, out);
    TRY(require_numbers(value));
    TRY(require_shape(indices, count));
    size_t bits = element_bits(value->element_type), position = 0;
    if (bits < 8) return invalid("An element of %zu bits has no address.", bits);
    if (count != value->rank)
        return invalid("The tensor has %zu dimensions, not %zu.", value->rank, count);
    for (size_t axis = 0; axis < count; axis++) {
        if (indices[axis] < 0 || indices[axis] >= value->shape[axis])
            return invalid("The index %" PRId64 " is outside dimension %zu, of size %" PRId64 ".",
                           indices[axis], axis, value->shape[axis]);
        position = position * (size_t)value->shape[axis] + (size_t)indices[axis];
    }
    *out = (char *)value->data + position * bits / 8;
    return NULL;
}

OrtStatus *CopyTensors(const OrtEnv *env, const OrtValue *const *sources, OrtValue *const *targets,
                       void *stream, size_t count) {
    REQUIRE(env, sources, targets);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(sources[i], targets[i]);
        TRY(require_numbers(sources[i]));
        TRY(require_numbers(targets[i]));
        TRY(IN_PYTHON(copy, sources[i], targets[i]));
    }
    return NULL;
}
