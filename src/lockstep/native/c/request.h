// One run's inputs and outputs, in the model's order. Run, RunAsync and bindings all make one.
#pragma once

#include "memory.h"
#include "session.h"

// Python reads and writes the fields up to `recording`. It holds a reference to each value.
typedef struct Request {
    // Null for one that is not fed.
    OrtValue **inputs;
    // The caller's buffers, or null. A run fills in those that it allocates.
    OrtValue **outputs;
    // Where each output goes. One that is not wanted goes NOWHERE.
    Place *places;
    OrtRunOptions *options;
    // The same for runs of a binding whose outputs are bound as before, and 0 for all others.
    int64_t binding;
    // Whether kernels on the CPU can use all tensors as they are, and the options allow a replay.
    int64_t is_plain;
    // Whether such a run has a buffer that shares memory with another tensor.
    int64_t is_entangled;
    // Set by Python when it lends a recorded run.
    const struct Recording *recording;

    OrtSession *session;
} Request;

Request *new_request(OrtSession *session, const OrtRunOptions *options);
void release_request(Request *request);

// These check a value's type against the model's.
OrtStatus *check_input(const OrtSession *session, size_t position, const OrtValue *value);
OrtStatus *check_buffer(const OrtSession *session, size_t position, const OrtValue *value);

OrtStatus *execute(Request *request);
