#include <stdlib.h>

#include "options.h"
#include "status.h"

OrtStatus *CreateRunOptions(OrtRunOptions **out) {
    REQUIRE(out);
    *out = NEW(OrtRunOptions, 1);
    atomic_init(&(*out)->references, 1);
    return NULL;
}

OrtRunOptions *retain_run_options(const OrtRunOptions *options) {
    OrtRunOptions *shared = (OrtRunOptions *)options;
    if (shared) add_reference(&shared->references);
    return shared;
}

void ReleaseRunOptions(OrtRunOptions *options) {
    if (!options || !was_last_reference(&options->references)) return;
    clear_settings(&options->settings);
    free(options);
}

bool needs_python(const OrtRunOptions *options) {
    const char *shrinkage = "memory.enable_memory_arena_shrinkage";
    return options && (options->terminate || find_text(&options->settings, ENTRY, shrinkage));
}

OrtStatus *RunOptionsSetTerminate(OrtRunOptions *options) {
    REQUIRE(options);
    options->terminate = true;
    return NULL;
}

OrtStatus *RunOptionsUnsetTerminate(OrtRunOptions *options) {
    REQUIRE(options);
    options->terminate = false;
    return NULL;
}

OrtStatus *AddRunConfigEntry(OrtRunOptions *options, const char *key, const char *text) {
    REQUIRE(options, key, text);
    set_text(&options->settings, ENTRY, key, text);
    return NULL;
}

const char *GetRunConfigEntry(const OrtRunOptions *options, const char *key) {
    return options && key ? find_text(&options->settings, ENTRY, key) : NULL;
}

// The rest has no effect, and is only read back.

OrtStatus *RunOptionsSetRunTag(OrtRunOptions *options, const char *tag) {
    REQUIRE(options);
    set_text(&options->settings, FIELD, "tag", tag ? tag : "");
    return NULL;
}

OrtStatus *RunOptionsGetRunTag(const OrtRunOptions *options, const char **out) {
    REQUIRE(options, out);
    const char *tag = find_text(&options->settings, FIELD, "tag");
    *out = tag ? tag : "";
    return NULL;
}

OrtStatus *RunOptionsSetRunLogSeverityLevel(OrtRunOptions *options, int severity) {
    REQUIRE(options);
    set_number(&options->settings, FIELD, "severity", severity);
    return NULL;
}

OrtStatus *RunOptionsGetRunLogSeverityLevel(const OrtRunOptions *options, int *out) {
    REQUIRE(options, out);
    *out = (int)find_number(&options->settings, FIELD, "severity", -1);
    return NULL;
}

OrtStatus *RunOptionsSetRunLogVerbosityLevel(OrtRunOptions *options, int verbosity) {
    REQUIRE(options);
    set_number(&options->settings, FIELD, "verbosity", verbosity);
    return NULL;
}

OrtStatus *RunOptionsGetRunLogVerbosityLevel(const OrtRunOptions *options, int *out) {
    REQUIRE(options, out);
    *out = (int)find_number(&options->settings, FIELD, "verbosity", 0);
    return NULL;
}
