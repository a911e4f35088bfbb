// Runs without Python, on the recordings that it has lent to a session.
#pragma once

#include "recording.h"

// False if Python has to do the run. Otherwise `status` is the run's.
bool replay(Request *request, OrtStatus **status);

void add_replay(OrtSession *session, const Recording *recording);
void drop_replays(OrtSession *session);
