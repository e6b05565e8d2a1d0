// What Mesa's shim for Intel GPUs takes from parts of Mesa that it can do without.
#include <stdlib.h>

unsigned long intel_debug[16];
int intel_device_info_from_json(const char *path, void *info) { return 0; }

const char *os_get_option(const char *name) { return getenv(name); }
const char *os_get_option_cached(const char *name) { return getenv(name); }
void os_log_message(const char *message) {}

// No option is set in a drirc file.
void driParseOptionInfo() {}
void driParseConfigFiles() {}
void driDestroyOptionCache() {}
void driDestroyOptionInfo() {}
int driCheckOption() { return 0; }
const char *driQueryOptionstr() { return ""; }
