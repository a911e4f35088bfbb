// Execution providers. The options of each are a group of settings under its name.
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "allocators.h"
#include "options.h"
#include "python.h"
#include "status.h"

#define CPU "CPUExecutionProvider"
#define CUDA "CUDAExecutionProvider"
#define TENSORRT "TensorrtExecutionProvider"

OrtStatus *GetAvailableProviders(char ***out, int *count) {
    REQUIRE(out, count);
    Settings found = {0};
    OrtStatus *status = IN_PYTHON(list_providers, &found);
    if (!status) {
        *out = NEW(char *, found.count);
        *count = (int)found.count;
        for (size_t i = 0; i < found.count; i++) (*out)[i] = new_text("%s", found.items[i].key);
    }
    clear_settings(&found);
    return status;
}

OrtStatus *ReleaseAvailableProviders(char **names, int count) {
    for (int i = 0; names && i < count; i++) free(names[i]);
    free(names);
    return NULL;
}

// It fails here and not at loading, since programs catch that error and go on with the CPU.
static OrtStatus *append(OrtSessionOptions *options, const char *provider, const Settings *own) {
    REQUIRE(options, own);
    TRY(IN_PYTHON(check_provider, provider, own));
    if (find_text(&options->settings, PROVIDER, provider)) return NULL;
    set_text(&options->settings, PROVIDER, provider, "");
    add_settings(&options->settings, own);
    return NULL;
}

static OrtStatus *append_and_clear(OrtSessionOptions *options, const char *provider,
                                   Settings *own) {
    OrtStatus *status = append(options, provider, own);
    clear_settings(own);
    return status;
}

static OrtStatus *append_on_device(OrtSessionOptions *options, const char *provider, int device) {
    Settings own = {0};
    set_number(&own, provider, "device_id", device);
    return append_and_clear(options, provider, &own);
}

EXPORTED OrtStatus *OrtSessionOptionsAppendExecutionProvider_CPU(OrtSessionOptions *options,
                                                                 int use_arena) {
    return append(options, CPU, &(Settings){0});
}

EXPORTED OrtStatus *OrtSessionOptionsAppendExecutionProvider_CUDA(OrtSessionOptions *options,
                                                                  int device) {
    return append_on_device(options, CUDA, device);
}

EXPORTED OrtStatus *OrtSessionOptionsAppendExecutionProvider_Tensorrt(OrtSessionOptions *options,
                                                                      int device) {
    return append_on_device(options, TENSORRT, device);
}

OrtStatus *SessionOptionsAppendExecutionProvider_CUDA(OrtSessionOptions *options,
                                                      const OrtCUDAProviderOptions *cuda) {
    REQUIRE(cuda);
    Settings own = {0};
    set_number(&own, CUDA, "device_id", cuda->device_id);
    if (cuda->gpu_mem_limit <= INT64_MAX)
        set_number(&own, CUDA, "gpu_mem_limit", (int64_t)cuda->gpu_mem_limit);
    if (cuda->has_user_compute_stream)
        set_number(&own, CUDA, "user_compute_stream", (intptr_t)cuda->user_compute_stream);
    return append_and_clear(options, CUDA, &own);
}

OrtStatus *SessionOptionsAppendExecutionProvider_TensorRT(OrtSessionOptions *options,
                                                          const OrtTensorRTProviderOptions *trt) {
    REQUIRE(trt);
    Settings own = {0};
    set_number(&own, TENSORRT, "device_id", trt->device_id);
    set_number(&own, TENSORRT, "trt_fp16_enable", !!trt->trt_fp16_enable);
    set_number(&own, TENSORRT, "trt_int8_enable", !!trt->trt_int8_enable);
    set_number(&own, TENSORRT, "trt_dla_enable", !!trt->trt_dla_enable);
    set_number(&own, TENSORRT, "trt_engine_cache_enable", !!trt->trt_engine_cache_enable);
    set_number(&own, TENSORRT, "trt_engine_decryption_enable", !!trt->trt_engine_decryption_enable);
    if (trt->trt_int8_calibration_table_name)
        set_text(&own, TENSORRT, "trt_int8_calibration_table_name",
                 trt->trt_int8_calibration_table_name);
    if (trt->trt_engine_cache_path)
        set_text(&own, TENSORRT, "trt_engine_cache_path", trt->trt_engine_cache_path);
    if (trt->has_user_compute_stream)
        set_number(&own, TENSORRT, "user_compute_stream", (intptr_t)trt->user_compute_stream);
    return append_and_clear(options, TENSORRT, &own);
}

static OrtStatus *update(Settings *own, const char *provider, const char *const *keys,
                         const char *const *texts, size_t count) {
    REQUIRE(own);
    if (count) REQUIRE(keys, texts);
    for (size_t i = 0; i < count; i++) REQUIRE(keys[i], texts[i]);
    for (size_t i = 0; i < count; i++) set_text(own, provider, keys[i], texts[i]);
    return NULL;
}

// The provider may be named in full, or without "ExecutionProvider".
OrtStatus *SessionOptionsAppendExecutionProvider(OrtSessionOptions *options, const char *name,
                                                 const char *const *keys, const char *const *texts,
                                                 size_t count) {
    REQUIRE(name);
    const char *ours[] = {CPU, CUDA, TENSORRT};
    for (size_t i = 0; i < COUNT_OF(ours); i++) {
        size_t length = strlen(name), short_length = strlen(ours[i]) - strlen("ExecutionProvider");
        if (length == short_length ? strncasecmp(name, ours[i], length) : strcmp(name, ours[i]))
            continue;
        Settings own = {0};
        TRY(update(&own, ours[i], keys, texts, count));
        return append_and_clear(options, ours[i], &own);
    }
    return invalid("lockstep has no provider \"%s\". Use CPU, CUDA or Tensorrt.", name);
}

// The options that the C API keeps opaque.

static OrtStatus *update_pointer(Settings *own, const char *provider, const char *key,
                                 void *pointer) {
    REQUIRE(own, key);
    set_number(own, provider, key, (intptr_t)pointer);
    return NULL;
}

static OrtStatus *get_pointer(const Settings *own, const char *provider, const char *key,
                              void **out) {
    REQUIRE(own, key, out);
    *out = (void *)(intptr_t)find_number(own, provider, key, 0);
    return NULL;
}

OrtStatus *CreateCUDAProviderOptions(Settings **out) {
    REQUIRE(out);
    *out = NEW(Settings, 1);
    return NULL;
}

OrtStatus *UpdateCUDAProviderOptions(Settings *own, const char *const *keys,
                                     const char *const *texts, size_t count) {
    return update(own, CUDA, keys, texts, count);
}

OrtStatus *UpdateCUDAProviderOptionsWithValue(Settings *own, const char *key, void *pointer) {
    return update_pointer(own, CUDA, key, pointer);
}

OrtStatus *GetCUDAProviderOptionsByName(const Settings *own, const char *key, void **out) {
    return get_pointer(own, CUDA, key, out);
}

OrtStatus *GetCUDAProviderOptionsAsString(const Settings *own, OrtAllocator *allocator,
                                          char **out) {
    REQUIRE(own, allocator, out);
    char *text = new_text("%s", "");
    for (size_t i = 0; i < own->count; i++) {
        char *shorter = text;
        text = new_text("%s%s%s=%s", shorter, i ? ";" : "", own->items[i].key, own->items[i].text);
        free(shorter);
    }
    OrtStatus *status = give_text(allocator, text, out);
    free(text);
    return status;
}

void ReleaseCUDAProviderOptions(Settings *own) { release_settings(own); }

OrtStatus *SessionOptionsAppendExecutionProvider_CUDA_V2(OrtSessionOptions *options,
                                                         const Settings *own) {
    return append(options, CUDA, own);
}

OrtStatus *CreateTensorRTProviderOptions(Settings **out) { return CreateCUDAProviderOptions(out); }

OrtStatus *UpdateTensorRTProviderOptions(Settings *own, const char *const *keys,
                                         const char *const *texts, size_t count) {
    return update(own, TENSORRT, keys, texts, count);
}

OrtStatus *UpdateTensorRTProviderOptionsWithValue(Settings *own, const char *key, void *pointer) {
    return update_pointer(own, TENSORRT, key, pointer);
}

OrtStatus *GetTensorRTProviderOptionsByName(const Settings *own, const char *key, void **out) {
    return get_pointer(own, TENSORRT, key, out);
}

OrtStatus *GetTensorRTProviderOptionsAsString(const Settings *own, OrtAllocator *allocator,
                                              char **out) {
    return GetCUDAProviderOptionsAsString(own, allocator, out);
}

void ReleaseTensorRTProviderOptions(Settings *own) { release_settings(own); }

OrtStatus *SessionOptionsAppendExecutionProvider_TensorRT_V2(OrtSessionOptions *options,
                                                             const Settings *own) {
    return append(options, TENSORRT, own);
}
