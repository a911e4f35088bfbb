// A few threads for RunAsync, which end when they run out of work.
#pragma once

#include "onnxruntime.h"

// If it fails, `work` is never called.
OrtStatus *in_background(void (*work)(void *), void *argument);
