/* Stands in for libdl.so.2 while linking: see CMakeLists.txt. */
void dladdr(void) {}
void dlclose(void) {}
void dlerror(void) {}
void dlinfo(void) {}
void dlopen(void) {}
void dlsym(void) {}
