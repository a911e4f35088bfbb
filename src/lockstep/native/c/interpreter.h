// Embeds CPython, or joins the interpreter of a host that is Python itself. It is never finalized.
#pragma once

#include <stdbool.h>

// Connects Python to the two tables. Returns null, or the reason why it could not.
char *start_interpreter(const void *services, void *entries);
bool is_own_interpreter(void);
// Comes before each call into Python. False if the host has finalized its interpreter.
bool attach_thread(void);
