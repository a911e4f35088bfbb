#include "recording.h"

#include "options.h"
#include "tensors.h"

static size_t tensor_count(const Request *request) {
    return request->session->inputs.count + request->session->outputs.count;
}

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

// Whether an output's buffer shares memory with another tensor, other than by `updates`.
static bool is_entangled(const Request *request, const int64_t *updates) {
    size_t inputs = request->session->inputs.count;
    for (size_t i = 0; i < request->session->outputs.count; i++) {
        const OrtValue *buffer = request->outputs[i];
        for (size_t earlier = 0; buffer && earlier < inputs + i; earlier++) {
            const OrtValue *other = tensor_of(request, earlier);
            if (!other || !overlap(buffer, other)) continue;
            bool is_same = other->data == buffer->data && other->nbytes == buffer->nbytes;
            if (!(is_same && updates && updates[i] == (int64_t)earlier)) return true;
        }
    }
    return false;
}

void examine(Request *request) {
    request->is_plain = !needs_python(request->options);
    for (size_t i = 0; i < tensor_count(request); i++)
        request->is_plain &= !tensor_of(request, i) || is_plain(tensor_of(request, i));
    for (size_t i = 0; i < request->session->outputs.count; i++)
        request->is_plain &= request->places[i] < 0;
    request->is_entangled = request->is_plain && is_entangled(request, NULL);
}

static bool fits(const OrtValue *tensor, const Layout *layout) {
    if (tensor->element_type != layout->element_type || (int64_t)tensor->rank != layout->rank)
        return false;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        if (layout->shape[axis] >= 0 && layout->shape[axis] != tensor->shape[axis]) return false;
    return true;
}

static int64_t bytes_of(const Layout *layout) {
    int64_t nbytes = (int64_t)element_bits(layout->element_type) / 8;
    for (int64_t axis = 0; axis < layout->rank; axis++) nbytes *= layout->shape[axis];
    return nbytes;
}

// False if a check fails, or if the workspace is not of the right size.
static bool plan_sizes(const Recording *recording, const Request *request) {
    const Plan *plan = recording->plan;
    const Extent *end = plan->extents + plan->extent_count;
    size_t inputs = request->session->inputs.count;
    for (const Extent *extent = plan->extents; extent < end; extent++)
        if (extent->tensor < inputs)
            plan->table[extent->slot] = request->inputs[extent->tensor]->shape[extent->axis];
    if (plan->function(plan->table)) return false;
    for (const Extent *extent = plan->extents; extent < end; extent++)
        if (extent->tensor >= inputs)
            recording->layouts[extent->tensor].shape[extent->axis] = plan->table[extent->slot];

    int64_t arena = plan->table[plan->arena_slot], scratch = plan->table[plan->scratch_slot];
    int64_t demand = arena + scratch;
    for (size_t i = inputs; i < tensor_count(request) && demand <= plan->most_demand; i++)
        demand += bytes_of(&recording->layouts[i]);
    return arena <= plan->arena_bytes && scratch <= plan->scratch_bytes &&
           plan->least_demand <= demand && demand <= plan->most_demand;
}

bool prepare(const Recording *recording, const Request *request) {
    const Plan *plan = recording->plan;
    const Layout *layouts = recording->layouts;
    size_t inputs = request->session->inputs.count;
    if (!request->is_plain) return false;
    if (request->is_entangled && (!plan || is_entangled(request, plan->updates))) return false;
    for (size_t i = 0; i < inputs; i++)
        if (request->inputs[i] ? !fits(request->inputs[i], &layouts[i]) : layouts[i].rank >= 0)
            return false;
    if (plan && !plan_sizes(recording, request)) return false;
    for (size_t i = inputs; i < tensor_count(request); i++)
        if (tensor_of(request, i) && !fits(tensor_of(request, i), &layouts[i])) return false;
    return true;
}

Outcome launch(const Recording *recording, const Request *request) {
    // Kernels may form addresses in an empty tensor, for which callers pass null.
    static _Alignas(64) char nothing[64];
    for (size_t i = 0; i < recording->patch_count; i++) {
        void *data = tensor_of(request, recording->patches[i].tensor)->data;
        *recording->patches[i].word = data ? data : nothing;
    }
    for (size_t i = 0; i < recording->fault_word_count; i++) recording->fault_words[i] = 0;
    for (size_t i = 0; i < recording->stage_count; i++) {
        const Stage *stage = &recording->stages[i];
        if (request->options && request->options->terminate) return LEFT_TO_PYTHON;
        if (stage->launch)
            stage->launch(stage->launcher);
        else if ((**stage->condition != 0) != stage->outcome)
            return LEFT_TO_PYTHON;
    }
    for (size_t i = 0; i < recording->fault_word_count; i++)
        if (recording->fault_words[i]) return FAULTED;
    return DONE;
}
