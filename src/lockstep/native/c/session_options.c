// Fields have the names of those of Python's SessionOptions, which checks them at loading.
#include <stdlib.h>
#include <string.h>

#include "options.h"
#include "status.h"
#include "tensors.h"

OrtStatus *CreateSessionOptions(OrtSessionOptions **out) {
    REQUIRE(out);
    *out = NEW(OrtSessionOptions, 1);
    return NULL;
}

OrtStatus *CloneSessionOptions(const OrtSessionOptions *options, OrtSessionOptions **out) {
    REQUIRE(options, out);
    OrtSessionOptions *clone = NEW(OrtSessionOptions, 1);
    clone->logging_function = options->logging_function;
    clone->logging_parameter = options->logging_parameter;
    add_settings(&clone->settings, &options->settings);
    *out = clone;
    return NULL;
}

void ReleaseSessionOptions(OrtSessionOptions *options) {
    if (options) clear_settings(&options->settings);
    free(options);
}

static OrtStatus *set_field(OrtSessionOptions *options, const char *name, int64_t number) {
    REQUIRE(options);
    set_number(&options->settings, FIELD, name, number);
    return NULL;
}

static OrtStatus *set_text_field(OrtSessionOptions *options, const char *name, const char *text) {
    REQUIRE(options, text);
    set_text(&options->settings, FIELD, name, text);
    return NULL;
}

OrtStatus *SetIntraOpNumThreads(OrtSessionOptions *options, int threads) {
    return set_field(options, "intra_op_num_threads", threads);
}

OrtStatus *DisablePerSessionThreads(OrtSessionOptions *options) {
    return set_field(options, "use_per_session_threads", false);
}

OrtStatus *SetSessionGraphOptimizationLevel(OrtSessionOptions *options, int level) {
    return set_field(options, "graph_optimization_level", level);
}

OrtStatus *SetOptimizedModelFilePath(OrtSessionOptions *options, const char *path) {
    return set_text_field(options, "optimized_model_filepath", path);
}

OrtStatus *EnableCpuMemArena(OrtSessionOptions *options) {
    return set_field(options, "enable_cpu_mem_arena", true);
}

OrtStatus *DisableCpuMemArena(OrtSessionOptions *options) {
    return set_field(options, "enable_cpu_mem_arena", false);
}

OrtStatus *EnableProfiling(OrtSessionOptions *options, const char *prefix) {
    TRY(set_text_field(options, "profile_file_prefix", prefix));
    return set_field(options, "enable_profiling", true);
}

OrtStatus *DisableProfiling(OrtSessionOptions *options) {
    return set_field(options, "enable_profiling", false);
}

OrtStatus *SetSessionLogId(OrtSessionOptions *options, const char *log_id) {
    return set_text_field(options, "logid", log_id);
}

OrtStatus *SetSessionLogSeverityLevel(OrtSessionOptions *options, int severity) {
    return set_field(options, "log_severity_level", severity);
}

OrtStatus *SetUserLoggingFunction(OrtSessionOptions *options, OrtLoggingFunction function,
                                  void *parameter) {
    REQUIRE(options);
    options->logging_function = function;
    options->logging_parameter = parameter;
    return NULL;
}

// The execution mode and the memory pattern have no effect, and are only read back.
OrtStatus *SetSessionExecutionMode(OrtSessionOptions *options, int mode) {
    return set_field(options, "execution_mode", mode);
}

OrtStatus *GetSessionExecutionMode(const OrtSessionOptions *options, int *out) {
    REQUIRE(options, out);
    *out = (int)find_number(&options->settings, FIELD, "execution_mode", 0);
    return NULL;
}

OrtStatus *EnableMemPattern(OrtSessionOptions *options) {
    return set_field(options, "enable_mem_pattern", true);
}

OrtStatus *DisableMemPattern(OrtSessionOptions *options) {
    return set_field(options, "enable_mem_pattern", false);
}

OrtStatus *GetMemPatternEnabled(const OrtSessionOptions *options, int *out) {
    REQUIRE(options, out);
    *out = (int)find_number(&options->settings, FIELD, "enable_mem_pattern", true);
    return NULL;
}

OrtStatus *AddFreeDimensionOverride(OrtSessionOptions *options, const char *denotation,
                                    int64_t size) {
    REQUIRE(options, denotation);
    set_number(&options->settings, "size by denotation", denotation, size);
    return NULL;
}

OrtStatus *AddFreeDimensionOverrideByName(OrtSessionOptions *options, const char *name,
                                          int64_t size) {
    REQUIRE(options, name);
    set_number(&options->settings, "size by name", name, size);
    return NULL;
}

OrtStatus *AddSessionConfigEntry(OrtSessionOptions *options, const char *key, const char *text) {
    REQUIRE(options, key, text);
    set_text(&options->settings, ENTRY, key, text);
    return NULL;
}

OrtStatus *HasSessionConfigEntry(const OrtSessionOptions *options, const char *key, int *out) {
    REQUIRE(options, key, out);
    *out = find_text(&options->settings, ENTRY, key) != NULL;
    return NULL;
}

// Without a buffer, it only tells the size.
OrtStatus *GetSessionConfigEntry(const OrtSessionOptions *options, const char *key, char *buffer,
                                 size_t *size) {
    REQUIRE(options, key, size);
    const char *text = find_text(&options->settings, ENTRY, key);
    if (!text) return invalid("The options have no entry \"%s\".", key);
    size_t room = *size;
    *size = strlen(text) + 1;
    if (buffer && room < *size)
        return invalid("The entry \"%s\" takes %zu bytes, not %zu.", key, *size, room);
    if (buffer) strcpy(buffer, text);
    return NULL;
}

static OrtStatus *add_tensor(OrtSessionOptions *options, const char *group, const char *name,
                             const OrtValue *tensor) {
    REQUIRE(options, name, tensor);
    TRY(require_tensor(tensor));
    add_setting(&options->settings, group, name, "", tensor);
    return NULL;
}

OrtStatus *AddInitializer(OrtSessionOptions *options, const char *name, const OrtValue *tensor) {
    return add_tensor(options, "initializer", name, tensor);
}

OrtStatus *AddExternalInitializers(OrtSessionOptions *options, const char *const *names,
                                   const OrtValue *const *tensors, size_t count) {
    if (count) REQUIRE(names, tensors);
    for (size_t i = 0; i < count; i++)
        TRY(add_tensor(options, "external initializer", names[i], tensors[i]));
    return NULL;
}

OrtStatus *AddExternalInitializersFromFilesInMemory(OrtSessionOptions *options,
                                                    const char *const *names, char *const *buffers,
                                                    const size_t *lengths, size_t count) {
    if (count) REQUIRE(names, buffers, lengths);
    for (size_t i = 0; i < count; i++) {
        OrtValue *file;
        int64_t shape[] = {(int64_t)lengths[i]};
        TRY(CreateTensorWithDataAsOrtValue(memory_at(HOST), buffers[i], lengths[i], shape, 1,
                                           ELEMENT_UINT8, &file));
        OrtStatus *status = add_tensor(options, "file", names[i], file);
        ReleaseValue(file);
        TRY(status);
    }
    return NULL;
}
