/* What the generated wrappers call for the checks. */
#pragma once

#include "recorder/checks/buffers.h"
#include "recorder/checks/endings.h"
#include "recorder/checks/object_collectives.h"
#include "recorder/checks/objects.h"
#include "recorder/checks/requests.h"
#include "recorder/checks/windows.h"
