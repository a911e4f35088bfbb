// A run as plain addresses, which `replays.py` makes. The workspace that it works in is lent with
// it, so it serves one run at a time. Tensors are numbered as the inputs and then the outputs.
#pragma once

#include "request.h"

typedef struct {
    // Negative for an input that is not fed.
    int64_t rank;
    // With a plan, an input's size is negative if it may be any, and an output's is the last run's.
    int64_t *shape;
    int64_t element_type;
} Layout;

// A word that gets a tensor's address.
typedef struct {
    void **word;
    size_t tensor;
} Patch;

// Launches a segment, or without `launch` checks that an If goes the recorded way.
typedef struct {
    int64_t (*launch)(void *launcher);
    void *launcher;
    const char *const *condition;
    int64_t outcome;
} Stage;

typedef struct {
    size_t slot, tensor, axis;
} Extent;

// For a model of one segment on any sizes, as `NativePlan` describes it.
typedef struct {
    int64_t (*function)(int64_t *table);
    int64_t *table;
    const Extent *extents;
    size_t extent_count;
    // For each output, the input whose memory it may share, or -1.
    const int64_t *updates;
    size_t arena_slot, scratch_slot;
    int64_t arena_bytes, scratch_bytes, least_demand, most_demand;
} Plan;

typedef struct Recording {
    // Releasing it gives the workspace back.
    Handle loan;
    const Layout *layouts;
    const Patch *patches;
    size_t patch_count;
    const Stage *stages;
    size_t stage_count;
    // They stay zero unless a kernel meets a bad value.
    int64_t *fault_words;
    size_t fault_word_count;
    // Null if the shapes are fixed.
    const Plan *plan;
} Recording;

// Sets the request's `is_plain` and `is_entangled`.
void examine(Request *request);
// Whether the recording can do the run. With a plan, this sets its tables and layouts for it.
bool prepare(const Recording *recording, const Request *request);

typedef enum { DONE, FAULTED, LEFT_TO_PYTHON } Outcome;

// Every output has its memory by now.
Outcome launch(const Recording *recording, const Request *request);
