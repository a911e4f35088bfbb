// The constants and the public structures of onnxruntime's C API. Its other types are opaque.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

typedef struct OrtEnv OrtEnv;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtRunOptions OrtRunOptions;
typedef struct OrtSession OrtSession;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtValue OrtValue;

typedef enum {
    ORT_OK = 0,
    ORT_FAIL = 1,
    ORT_INVALID_ARGUMENT = 2,
    ORT_NOT_IMPLEMENTED = 9,
} OrtErrorCode;

typedef enum {
    KIND_NOTHING = 0,
    KIND_TENSOR = 1,
    KIND_SEQUENCE = 2,
    KIND_MAP = 3,
    KIND_OPTIONAL = 6,
} Kind;

typedef enum {
    ELEMENT_UNDEFINED = 0,
    ELEMENT_UINT8 = 2,
    ELEMENT_INT64 = 7,
    ELEMENT_STRING = 8,
} ElementType;

typedef struct OrtAllocator {
    uint32_t version;
    void *(*Alloc)(struct OrtAllocator *self, size_t size);
    void (*Free)(struct OrtAllocator *self, void *block);
    const OrtMemoryInfo *(*Info)(const struct OrtAllocator *self);
    void *(*Reserve)(struct OrtAllocator *self, size_t size);
    // Optional functions of later versions.
    void *absent[8];
} OrtAllocator;

typedef struct {
    int device_id;
    int cudnn_conv_algo_search;
    size_t gpu_mem_limit;
    int arena_extend_strategy;
    int do_copy_in_default_stream;
    int has_user_compute_stream;
    void *user_compute_stream;
} OrtCUDAProviderOptions;

typedef struct {
    int device_id;
    int has_user_compute_stream;
    void *user_compute_stream;
    int trt_max_partition_iterations;
    int trt_min_subgraph_size;
    size_t trt_max_workspace_size;
    int trt_fp16_enable;
    int trt_int8_enable;
    const char *trt_int8_calibration_table_name;
    int trt_int8_use_native_calibration_table;
    int trt_dla_enable;
    int trt_dla_core;
    int trt_dump_subgraphs;
    int trt_engine_cache_enable;
    const char *trt_engine_cache_path;
    int trt_engine_decryption_enable;
} OrtTensorRTProviderOptions;

typedef void (*OrtLoggingFunction)(void *parameter, int severity, const char *category,
                                   const char *log_id, const char *location, const char *message);

typedef void (*RunAsyncCallback)(void *user_data, OrtValue **outputs, size_t count,
                                 OrtStatus *status);
