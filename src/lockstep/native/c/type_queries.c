// What the C API tells of a Type.
#include "status.h"
#include "types.h"

OrtStatus *GetOnnxTypeFromTypeInfo(const Type *type, Kind *out) {
    REQUIRE(type, out);
    *out = type->kind;
    return NULL;
}

OrtStatus *GetDenotationFromTypeInfo(const Type *type, const char **out, size_t *length) {
    REQUIRE(type, out, length);
    *out = "";
    *length = 0;
    return NULL;
}

// A type of another kind gives null, and no error.
static OrtStatus *cast(const Type *type, Kind kind, const Type **out) {
    REQUIRE(type, out);
    *out = type->kind == kind ? type : NULL;
    return NULL;
}

OrtStatus *CastTypeInfoToTensorInfo(const Type *type, const Type **out) {
    return cast(type, KIND_TENSOR, out);
}

OrtStatus *CastTypeInfoToSequenceTypeInfo(const Type *type, const Type **out) {
    return cast(type, KIND_SEQUENCE, out);
}

OrtStatus *CastTypeInfoToMapTypeInfo(const Type *type, const Type **out) {
    return cast(type, KIND_MAP, out);
}

OrtStatus *CastTypeInfoToOptionalTypeInfo(const Type *type, const Type **out) {
    return cast(type, KIND_OPTIONAL, out);
}

OrtStatus *GetSequenceElementType(const Type *type, Type **out) {
    REQUIRE(type, out);
    *out = clone_type(type->content);
    return NULL;
}

OrtStatus *GetMapValueType(const Type *type, Type **out) {
    return GetSequenceElementType(type, out);
}

OrtStatus *GetOptionalContainedTypeInfo(const Type *type, Type **out) {
    return GetSequenceElementType(type, out);
}

OrtStatus *GetTensorElementType(const Type *type, int *out) {
    REQUIRE(type, out);
    *out = type->element_type;
    return NULL;
}

OrtStatus *GetMapKeyType(const Type *type, int *out) { return GetTensorElementType(type, out); }

bool TensorTypeAndShape_HasShape(const Type *type) { return type && type->has_shape; }

OrtStatus *GetDimensionsCount(const Type *type, size_t *out) {
    REQUIRE(type, out);
    *out = type->rank;
    return NULL;
}

OrtStatus *GetDimensions(const Type *type, int64_t *sizes, size_t room) {
    REQUIRE(type);
    if (room && type->rank) REQUIRE(sizes);
    for (size_t axis = 0; axis < room && axis < type->rank; axis++) sizes[axis] = type->shape[axis];
    return NULL;
}

OrtStatus *GetSymbolicDimensions(const Type *type, const char **names, size_t room) {
    REQUIRE(type);
    if (room && type->rank) REQUIRE(names);
    for (size_t axis = 0; axis < room && axis < type->rank; axis++)
        names[axis] = type->names ? type->names[axis] : "";
    return NULL;
}

// As in onnxruntime, a size that is not fixed makes it -1.
OrtStatus *GetTensorShapeElementCount(const Type *type, size_t *out) {
    REQUIRE(type, out);
    *out = 1;
    for (size_t axis = 0; axis < type->rank; axis++) {
        if (type->shape[axis] < 0) {
            *out = (size_t)-1;
            break;
        }
        if (__builtin_mul_overflow(*out, type->shape[axis], out))
            return invalid("The shape has too many elements to count.");
    }
    return NULL;
}
