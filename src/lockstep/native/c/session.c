#include "session.h"

#include <stdlib.h>
#include <string.h>

#include "allocators.h"
#include "environment.h"
#include "options.h"
#include "replay.h"
#include "status.h"

enum { MOST_NAMES_IN_A_MESSAGE = 8 };

void add_port(OrtSession *session, Role role, const char *name, Type *type) {
    Ports *ports = role == ROLE_OUTPUT ? &session->outputs : &session->inputs;
    ports->items = grown(ports->items, ports->count, sizeof(Port));
    ports->items[ports->count++] = (Port){.name = new_text("%s", name), .type = type};
    session->plain_inputs += role == ROLE_INPUT;
}

static void clear_ports(Ports *ports) {
    for (size_t i = 0; i < ports->count; i++) {
        free(ports->items[i].name);
        ReleaseTypeInfo(ports->items[i].type);
    }
    free(ports->items);
}

static OrtStatus *unknown_port(const Ports *ports, const char *name) {
    char *known = new_text("%s", ports->count ? "" : " none");
    for (size_t i = 0; i < ports->count && i < MOST_NAMES_IN_A_MESSAGE; i++) {
        char *shorter = known;
        known = new_text("%s%s \"%s\"", shorter, i ? "," : "", ports->items[i].name);
        free(shorter);
    }
    OrtStatus *status = invalid("The model has no %s \"%s\". It has%s%s.", ports->side, name, known,
                                ports->count > MOST_NAMES_IN_A_MESSAGE ? " and more" : "");
    free(known);
    return status;
}

OrtStatus *find_port(const Ports *ports, const char *name, size_t guess, size_t *out) {
    if (!name) return invalid("The name of an %s is null.", ports->side);
    for (size_t i = 0; i < ports->count; i++) {
        *out = (guess + i) % ports->count;
        if (!strcmp(ports->items[*out].name, name)) return NULL;
    }
    return unknown_port(ports, name);
}

static OrtSession *new_session(const OrtSessionOptions *options) {
    const char *log_id = find_text(&options->settings, FIELD, "logid");
    OrtSession *session = NEW(OrtSession, 1);
    session->inputs.side = "input";
    session->outputs.side = "output";
    session->logger = (Logger){
        .function = options->logging_function,
        .parameter = options->logging_parameter,
        .severity = (int)find_number(&options->settings, FIELD, "log_severity_level", -1),
        .id = log_id ? new_text("%s", log_id) : NULL,
    };
    atomic_init(&session->references, 1);
    pthread_mutex_init(&session->lending, NULL);
    return session;
}

// From the path, or without one from the bytes.
static OrtStatus *load(const char *path, const void *bytes, size_t nbytes,
                       const OrtSessionOptions *given, OrtSession **out) {
    static const OrtSessionOptions defaults;
    const OrtSessionOptions *options = given ? given : &defaults;
    Settings settings = {0};
    add_settings(&settings, &options->settings);
    if (!find_number(&settings, FIELD, "use_per_session_threads", true)) {
        set_number(&settings, FIELD, "use_per_session_threads", true);
        set_number(&settings, FIELD, "intra_op_num_threads", global_threads());
    }

    OrtSession *session = new_session(options);
    const Logger *outer = set_thread_logger(&session->logger);
    OrtStatus *status = IN_PYTHON(load, path, bytes, nbytes, &settings, session, &session->metadata,
                                  &session->model);
    set_thread_logger(outer);
    clear_settings(&settings);
    if (status) ReleaseSession(session);
    *out = status ? NULL : session;
    return status;
}

OrtStatus *CreateSession(const OrtEnv *env, const char *path, const OrtSessionOptions *options,
                         OrtSession **out) {
    REQUIRE(env, path, out);
    return load(path, NULL, 0, options, out);
}

OrtStatus *CreateSessionFromArray(const OrtEnv *env, const void *bytes, size_t nbytes,
                                  const OrtSessionOptions *options, OrtSession **out) {
    REQUIRE(env, bytes, out);
    return load(NULL, bytes, nbytes, options, out);
}

OrtStatus *CreateSessionWithPrepackedWeightsContainer(const OrtEnv *env, const char *path,
                                                      const OrtSessionOptions *options,
                                                      void *container, OrtSession **out) {
    return CreateSession(env, path, options, out);
}

OrtStatus *CreateSessionFromArrayWithPrepackedWeightsContainer(const OrtEnv *env, const void *bytes,
                                                               size_t nbytes,
                                                               const OrtSessionOptions *options,
                                                               void *container, OrtSession **out) {
    return CreateSessionFromArray(env, bytes, nbytes, options, out);
}

OrtSession *retain_session(OrtSession *session) {
    add_reference(&session->references);
    return session;
}

void ReleaseSession(OrtSession *session) {
    if (!session || !was_last_reference(&session->references)) return;
    drop_replays(session);
    if (session->model) release_now(session->model);
    clear_ports(&session->inputs);
    clear_ports(&session->outputs);
    clear_settings(&session->metadata);
    free((char *)session->logger.id);
    pthread_mutex_destroy(&session->lending);
    free(session);
}

OrtStatus *SessionGetProfilingStartTimeNs(const OrtSession *session, uint64_t *out) {
    REQUIRE(session, out);
    *out = (uint64_t)find_number(&session->metadata, FIELD, "profiling_start_time_ns", 0);
    return NULL;
}

OrtStatus *SessionEndProfiling(OrtSession *session, OrtAllocator *allocator, char **out) {
    REQUIRE(session, allocator, out);
    Settings answer = {0};
    OrtStatus *status = IN_PYTHON(end_profiling, session->model, &answer);
    if (!status) status = give_text(allocator, find_text(&answer, FIELD, "file"), out);
    clear_settings(&answer);
    return status;
}
