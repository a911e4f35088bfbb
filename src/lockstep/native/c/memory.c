#include "memory.h"

#include <pthread.h>
#include <string.h>

#include "allocators.h"
#include "heap.h"
#include "status.h"

enum { DEVICE_CPU = 0, DEVICE_GPU = 1 };
enum { HOST_ACCESSIBLE = 5 };
enum { NVIDIA = 0x10DE };

static _Atomic(OrtMemoryInfo *) known;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

static bool are_equal(const MemoryDescription *a, const MemoryDescription *b) {
    return a->allocator_type == b->allocator_type && a->id == b->id &&
           a->memory_type == b->memory_type && a->device_type == b->device_type &&
           a->device_memory_type == b->device_memory_type && a->vendor == b->vendor &&
           !strcmp(a->name, b->name);
}

static OrtMemoryInfo *find(const MemoryDescription *description) {
    OrtMemoryInfo *memory = known;
    while (memory && !are_equal(&memory->is, description)) memory = memory->next;
    return memory;
}

static Place place_of(const MemoryDescription *is) {
    if (is->device_type == DEVICE_CPU || is->device_memory_type == HOST_ACCESSIBLE) return HOST;
    return is->device_type == DEVICE_GPU && is->vendor == NVIDIA && is->id >= 0 ? is->id : NOWHERE;
}

static OrtMemoryInfo *interned(MemoryDescription description) {
    OrtMemoryInfo *memory = find(&description);
    if (memory) return memory;
    pthread_mutex_lock(&adding);
    if (!(memory = find(&description))) {
        Place place = place_of(&description);
        description.name = new_text("%s", description.name);
        memory = NEW(OrtMemoryInfo, 1);
        *memory = (OrtMemoryInfo){
            .allocator = allocator_for(place), .is = description, .place = place, .next = known};
        known = memory;
    }
    pthread_mutex_unlock(&adding);
    return memory;
}

// Any name is accepted, as some clients describe all devices that they know before each run.
static OrtMemoryInfo *memory_named(const char *name, int allocator_type, int id, int memory_type) {
    bool is_pinned = !strcmp(name, "CudaPinned");
    return interned((MemoryDescription){
        .name = name,
        .allocator_type = allocator_type,
        .id = id,
        .memory_type = memory_type,
        .device_type = is_pinned || !strcmp(name, "Cpu") ? DEVICE_CPU : DEVICE_GPU,
        .device_memory_type = is_pinned ? HOST_ACCESSIBLE : 0,
        .vendor = is_pinned || !strcmp(name, "Cuda") ? NVIDIA : 0,
    });
}

OrtMemoryInfo *memory_at(Place place) {
    return place == HOST ? memory_named("Cpu", 0, 0, 0) : memory_named("Cuda", 0, (int)place, 0);
}

OrtStatus *require_usable(const OrtMemoryInfo *memory) {
    if (memory->place != NOWHERE) return NULL;
    return invalid("lockstep has no memory \"%s\" with the id %d. Use \"Cpu\" or \"Cuda\".",
                   memory->is.name, memory->is.id);
}

OrtStatus *CreateMemoryInfo(const char *name, int allocator_type, int id, int memory_type,
                            OrtMemoryInfo **out) {
    REQUIRE(name, out);
    *out = memory_named(name, allocator_type, id, memory_type);
    return NULL;
}

OrtStatus *CreateCpuMemoryInfo(int allocator_type, int memory_type, OrtMemoryInfo **out) {
    REQUIRE(out);
    *out = memory_named("Cpu", allocator_type, 0, memory_type);
    return NULL;
}

OrtStatus *CreateMemoryInfo_V2(const char *name, int device_type, uint32_t vendor, int32_t id,
                               int device_memory_type, size_t alignment, int allocator_type,
                               OrtMemoryInfo **out) {
    REQUIRE(name, out);
    *out = interned((MemoryDescription){
        .name = name,
        .allocator_type = allocator_type,
        .id = id,
        .device_type = device_type,
        .device_memory_type = device_memory_type,
        .vendor = vendor,
    });
    return NULL;
}

OrtStatus *CompareMemoryInfo(const OrtMemoryInfo *first, const OrtMemoryInfo *second, int *out) {
    REQUIRE(first, second, out);
    *out = first == second ? 0 : -1;
    return NULL;
}

OrtStatus *MemoryInfoGetName(const OrtMemoryInfo *memory, const char **out) {
    REQUIRE(memory, out);
    *out = memory->is.name;
    return NULL;
}

OrtStatus *MemoryInfoGetId(const OrtMemoryInfo *memory, int *out) {
    REQUIRE(memory, out);
    *out = memory->is.id;
    return NULL;
}

OrtStatus *MemoryInfoGetMemType(const OrtMemoryInfo *memory, int *out) {
    REQUIRE(memory, out);
    *out = memory->is.memory_type;
    return NULL;
}

OrtStatus *MemoryInfoGetType(const OrtMemoryInfo *memory, int *out) {
    REQUIRE(memory, out);
    *out = memory->is.allocator_type;
    return NULL;
}

void MemoryInfoGetDeviceType(const OrtMemoryInfo *memory, int *out) {
    if (memory && out) *out = memory->is.device_type;
}

int MemoryInfoGetDeviceMemType(const OrtMemoryInfo *memory) {
    return memory ? memory->is.device_memory_type : 0;
}

uint32_t MemoryInfoGetVendorId(const OrtMemoryInfo *memory) {
    return memory ? memory->is.vendor : 0;
}
