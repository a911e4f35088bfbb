// Sequences and maps.
#pragma once

#include "values.h"

// It takes over the references of the items. KIND_NOTHING makes an optional that is empty.
OrtValue *adopt_items(Kind kind, OrtValue *const *items, size_t count);
