// Repeats a recorded run without Python. `replays.py` makes the records from a Replay, and lends
// the workspace with them, so each serves one run at a time.
#pragma once

#include "request.h"

typedef struct {
    // Negative for an input that is not fed.
    int64_t rank;
    const int64_t *shape;
    int64_t element_type;
} Layout;

// A word that gets a tensor's address. The outputs are numbered after the inputs.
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

typedef struct Recording {
    // Releasing it gives the workspace back.
    Handle loan;
    // Of the inputs, and then of the outputs.
    const Layout *layouts;
    const Patch *patches;
    size_t patch_count;
    const Stage *stages;
    size_t stage_count;
    // They stay zero unless a kernel meets a bad value.
    int64_t *fault_words;
    size_t fault_word_count;
} Recording;

bool suits_replay(const Request *request);
// False if Python has to do the run, which it then also explains if it fails.
bool replay(Request *request);

void add_replay(OrtSession *session, const Recording *recording);
void drop_replays(OrtSession *session);
