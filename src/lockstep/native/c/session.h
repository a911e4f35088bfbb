// A loaded model. Python holds the model itself, and describes it here once.
#pragma once

#include <pthread.h>

#include "heap.h"
#include "logging.h"
#include "python.h"
#include "settings.h"
#include "types.h"

typedef struct {
    char *name;
    Type *type;
} Port;

typedef struct {
    // "input" or "output".
    const char *side;
    Port *items;
    size_t count;
} Ports;

typedef enum { ROLE_INPUT, ROLE_INITIALIZER, ROLE_OUTPUT } Role;

struct OrtSession {
    Handle model;
    // The initializers that may be fed follow the `plain_inputs`.
    Ports inputs, outputs;
    size_t plain_inputs;
    Settings metadata;
    Logger logger;
    References references;

    pthread_mutex_t lending;
    // Those that no run is using.
    struct Replay *replays;
};

// It takes over `type`.
void add_port(OrtSession *session, Role role, const char *name, Type *type);
// The search starts at `guess`, as callers mostly keep the model's order.
OrtStatus *find_port(const Ports *ports, const char *name, size_t guess, size_t *out);

OrtSession *retain_session(OrtSession *session);
void ReleaseSession(OrtSession *session);
