/* What the generated wrappers call for the checks. */
#pragma once

#include "checks/buffers.h"
#include "checks/endings.h"
#include "checks/object_collectives.h"
#include "checks/objects.h"
#include "checks/requests.h"
#include "checks/windows.h"
