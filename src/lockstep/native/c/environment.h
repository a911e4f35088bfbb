// The process's one environment. As in onnxruntime, the first to create it configures it.
#pragma once

#include "onnxruntime.h"

// For sessions without threads of their own. 0 is one for each core.
int global_threads(void);
