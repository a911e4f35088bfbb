#include "replay.h"

#include <stdlib.h>
#include <string.h>

#include "options.h"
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

static size_t tensor_count(const OrtSession *session) {
    return session->inputs.count + session->outputs.count;
}

// The outputs follow the inputs.
static OrtValue *tensor_of(const Request *request, size_t number) {
    size_t inputs = request->session->inputs.count;
    return number < inputs ? request->inputs[number] : request->outputs[number - inputs];
}

static bool is_plain(const OrtValue *value) {
    size_t size = element_bits(value->element_type) / 8;
    return value->kind == KIND_TENSOR && value->place == HOST && size &&
           value->element_type != ELEMENT_STRING && (uintptr_t)value->data % size == 0;
}

static bool overlap(const OrtValue *a, const OrtValue *b) {
    uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return first < second + b->nbytes && second < first + a->nbytes;
}

bool suits_replay(const Request *request) {
    size_t inputs = request->session->inputs.count;
    for (size_t i = 0; i < tensor_count(request->session); i++) {
        const OrtValue *tensor = tensor_of(request, i);
        if (tensor && !is_plain(tensor)) return false;
        if (i < inputs) continue;
        if (request->places[i - inputs] >= 0) return false;
        for (size_t earlier = 0; tensor && earlier < i; earlier++)
            if (tensor_of(request, earlier) && overlap(tensor, tensor_of(request, earlier)))
                return false;
    }
    return !needs_python(request->options);
}

static bool fits(const Recording *recording, const Request *request) {
    for (size_t i = 0; i < tensor_count(request->session); i++) {
        const OrtValue *tensor = tensor_of(request, i);
        const Layout *layout = &recording->layouts[i];
        if (!tensor && i < request->session->inputs.count && layout->rank >= 0) return false;
        if (tensor && (tensor->element_type != layout->element_type ||
                       !has_shape(tensor, layout->shape, (size_t)layout->rank)))
            return false;
    }
    return true;
}

// Null if there is no room.
static OrtValue *new_output(OrtValue *spares[SPARES], const Layout *layout) {
    for (size_t i = 0; i < SPARES; i++)
        if (spares[i] && spares[i]->references == 1) return retain_value(spares[i]);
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

static bool launch_stages(const Recording *recording, const Request *request) {
    // Kernels may form addresses in an empty tensor, for which callers pass null.
    static _Alignas(64) char nothing[64];
    for (size_t i = 0; i < recording->patch_count; i++) {
        void *data = tensor_of(request, recording->patches[i].tensor)->data;
        *recording->patches[i].word = data ? data : nothing;
    }
    for (size_t i = 0; i < recording->fault_word_count; i++) recording->fault_words[i] = 0;
    for (size_t i = 0; i < recording->stage_count; i++) {
        const Stage *stage = &recording->stages[i];
        if (request->options && request->options->terminate) return false;
        if (stage->launch)
            stage->launch(stage->launcher);
        else if ((**stage->condition != 0) != stage->outcome)
            return false;
    }
    for (size_t i = 0; i < recording->fault_word_count; i++)
        if (recording->fault_words[i]) return false;
    return true;
}

// If it fails, the request is as it was.
static bool run(Replay *replay, Request *request) {
    size_t count = request->session->outputs.count;
    const Layout *layouts = replay->recording->layouts + request->session->inputs.count;
    bool *is_new = NEW(bool, count), is_done = true;
    for (size_t i = 0; i < count && is_done; i++) {
        is_new[i] = !request->outputs[i];
        if (is_new[i]) request->outputs[i] = new_output(replay->spares[i], &layouts[i]);
        is_done = request->outputs[i] != NULL;
    }
    is_done = is_done && launch_stages(replay->recording, request);
    for (size_t i = 0; i < count && !is_done; i++) {
        if (!is_new[i]) continue;
        ReleaseValue(request->outputs[i]);
        request->outputs[i] = NULL;
    }
    free(is_new);
    return is_done;
}

static void put_back(OrtSession *session, Replay *replay) {
    pthread_mutex_lock(&session->lending);
    replay->next = session->replays;
    session->replays = replay;
    pthread_mutex_unlock(&session->lending);
}

// One that fits the request, or else the one that has been idle longest, if there is any.
static Replay *take(OrtSession *session, const Request *request, bool *is_fitting) {
    pthread_mutex_lock(&session->lending);
    Replay **link = &session->replays;
    for (; *link; link = &(*link)->next) {
        *is_fitting = request->suits_replay && fits((*link)->recording, request);
        if (*is_fitting || !(*link)->next) break;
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

bool replay(Request *request) {
    bool is_fitting = false;
    Replay *taken = take(request->session, request, &is_fitting);
    if (is_fitting && run(taken, request)) {
        put_back(request->session, taken);
        return true;
    }
    // Python gets the workspace back for this run, so there are never more than runs at once.
    if (taken) drop(request->session, taken);
    return false;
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
