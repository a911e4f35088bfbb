#include "replay.h"

#include <stdlib.h>
#include <string.h>

#include "status.h"
#include "tensors.h"

// A caller often holds one result while it asks for the next.
enum { SPARES = 2 };
enum { MOST_SPARE_BYTES = 64 << 20 };

typedef struct Replay {
    const Recording *recording;
    struct Replay *next;
    // Earlier results of each output, whose memory is used again once the caller has dropped them.
    // The system takes a page fault for every page of a new one.
    OrtValue *spares[][SPARES];
} Replay;

// Null if there is no room.
static OrtValue *new_output(OrtValue *spares[SPARES], const Layout *layout) {
    for (size_t i = 0; i < SPARES; i++)
        if (spares[i] && spares[i]->references == 1 &&
            has_shape(spares[i], layout->shape, (size_t)layout->rank))
            return retain_value(spares[i]);
    OrtValue *output = NULL;
    ReleaseStatus(CreateTensorAsOrtValue(&memory_at(HOST)->allocator, layout->shape,
                                         (size_t)layout->rank, (int)layout->element_type, &output));
    if (output && output->nbytes <= MOST_SPARE_BYTES) {
        ReleaseValue(spares[SPARES - 1]);
        memmove(spares + 1, spares, (SPARES - 1) * sizeof *spares);
        spares[0] = retain_value(output);
    }
    return output;
}

// If it is left to Python, the request is as it was.
static Outcome run(Replay *replay, Request *request) {
    size_t count = request->session->outputs.count;
    const Layout *layouts = replay->recording->layouts + request->session->inputs.count;
    bool *is_new = NEW(bool, count), has_memory = true;
    for (size_t i = 0; i < count && has_memory; i++) {
        is_new[i] = !request->outputs[i];
        if (is_new[i]) request->outputs[i] = new_output(replay->spares[i], &layouts[i]);
        has_memory = request->outputs[i] != NULL;
    }
    Outcome outcome = has_memory ? launch(replay->recording, request) : LEFT_TO_PYTHON;
    for (size_t i = 0; i < count && outcome == LEFT_TO_PYTHON; i++) {
        if (!is_new[i]) continue;
        ReleaseValue(request->outputs[i]);
        request->outputs[i] = NULL;
    }
    free(is_new);
    return outcome;
}

static void put_back(OrtSession *session, Replay *replay) {
    pthread_mutex_lock(&session->lending);
    replay->next = session->replays;
    session->replays = replay;
    pthread_mutex_unlock(&session->lending);
}

// One that is prepared for the request, or else the one that has been idle longest.
static Replay *take(OrtSession *session, const Request *request, bool *is_prepared) {
    pthread_mutex_lock(&session->lending);
    Replay **link = &session->replays;
    for (; *link; link = &(*link)->next) {
        *is_prepared = prepare((*link)->recording, request);
        if (*is_prepared || !(*link)->next) break;
    }
    Replay *replay = *link;
    if (replay) *link = replay->next;
    pthread_mutex_unlock(&session->lending);
    return replay;
}

static void drop(const OrtSession *session, Replay *replay) {
    for (size_t output = 0; output < session->outputs.count; output++)
        for (size_t i = 0; i < SPARES; i++) ReleaseValue(replay->spares[output][i]);
    release_later(replay->recording->loan);
    free(replay);
}

bool replay(Request *request, OrtStatus **status) {
    bool is_prepared = false;
    Replay *taken = take(request->session, request, &is_prepared);
    Outcome outcome = is_prepared ? run(taken, request) : LEFT_TO_PYTHON;
    if (outcome == LEFT_TO_PYTHON) {
        // Python gets the workspace back for this run, so there are never more than runs at once.
        if (taken) drop(request->session, taken);
        return false;
    }
    *status = outcome == FAULTED ? IN_PYTHON(explain_fault, taken->recording->loan) : NULL;
    put_back(request->session, taken);
    return true;
}

void add_replay(OrtSession *session, const Recording *recording) {
    Replay *replay = zeroed(1, sizeof(Replay) + session->outputs.count * sizeof *replay->spares);
    replay->recording = recording;
    put_back(session, replay);
}

void drop_replays(OrtSession *session) {
    for (Replay *replay; (replay = session->replays); drop(session, replay))
        session->replays = replay->next;
}
