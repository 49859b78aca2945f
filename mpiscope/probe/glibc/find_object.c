/* GCC's unwinder, which is linked into the core, finds its tables with a function of glibc 2.35 if
 * the build machine has that. This one takes its place, for the core alone. */
#include <dlfcn.h>

#include "loader/objects.h"

#ifdef DLFO_EH_SEGMENT_TYPE
__attribute__((used)) int _dl_find_object(void *address, struct dl_find_object *result) {
    struct object object;
    if (!object_at(address, &object))
        return -1;
    *result = (struct dl_find_object){0};
    for (size_t i = 0; i < object.header_count; i++)
        if (object.headers[i].p_type == DLFO_EH_SEGMENT_TYPE)
            result->dlfo_eh_frame = (void *)(object.base + object.headers[i].p_vaddr);
    return 0;
}
#endif
