#include "elements.h"

#include "status.h"

// From 24 on, the order is not that of ONNX's files.
static const struct {
    const char *name;
    size_t bits;
} ELEMENTS[] = {
    {"undefined", 0},      {"float", 32},       {"uint8", 8},
    {"int8", 8},           {"uint16", 16},      {"int16", 16},
    {"int32", 32},         {"int64", 64},       {"string", 8 * sizeof(Text)},
    {"bool", 8},           {"float16", 16},     {"double", 64},
    {"uint32", 32},        {"uint64", 64},      {"complex64", 64},
    {"complex128", 128},   {"bfloat16", 16},    {"float8e4m3fn", 8},
    {"float8e4m3fnuz", 8}, {"float8e5m2", 8},   {"float8e5m2fnuz", 8},
    {"uint4", 4},          {"int4", 4},         {"float4e2m1", 4},
    {"uint2", 2},          {"int2", 2},         {"float8e8m0", 8},
};

static size_t row_of(int64_t type) {
    return (uint64_t)type < COUNT_OF(ELEMENTS) ? (size_t)type : ELEMENT_UNDEFINED;
}

size_t element_bits(int64_t type) { return ELEMENTS[row_of(type)].bits; }

const char *element_name(int64_t type) { return ELEMENTS[row_of(type)].name; }
