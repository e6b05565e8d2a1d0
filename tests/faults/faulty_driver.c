// Stands between ggml and the Vulkan loader, once loaded before both. It counts objects, and fails calls on request.

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4, FEATURE_NOT_PRESENT = -8, MOST_ALLOCATIONS = 4096 };

int64_t objects, bytes;      // that exist now
int64_t budget = INT64_MAX;  // for `bytes`
int64_t refuse_in;           // counts down the calls that may run out of memory; the one that reaches 0 does
int64_t lose_in;             // the same for submissions and waits, and the device then stays lost
int64_t is_too_old;          // if set, no device can be made

static int lost;
static struct { uintptr_t handle; int64_t size; } allocations[MOST_ALLOCATIONS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

// All these functions take at most six integers or pointers.
#define PARAMETERS uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f
#define CALL real(a, b, c, d, e, f)
typedef int32_t (*Function)(PARAMETERS);

static int64_t add(int64_t * counter, int64_t amount) { return __atomic_add_fetch(counter, amount, __ATOMIC_SEQ_CST); }
static int is_lost(void) { return lost |= add(&lose_in, -1) == 0; }

static int32_t refusable(Function real, PARAMETERS) { return add(&refuse_in, -1) ? CALL : OUT_OF_DEVICE_MEMORY; }
static int32_t submit(Function real, PARAMETERS) { return is_lost() ? DEVICE_LOST : refusable(real, a, b, c, d, e, f); }

static int32_t start(Function real, PARAMETERS) { return is_too_old ? FEATURE_NOT_PRESENT : CALL; }

static int32_t await(Function real, PARAMETERS) {
    const int32_t result = CALL;
    return result == 0 && is_lost() ? DEVICE_LOST : result;  // only when the real device has finished
}

static int32_t create(Function real, PARAMETERS) {
    const int32_t result = refusable(real, a, b, c, d, e, f);
    add(&objects, result == 0);
    return result;
}

static int32_t destroy(Function real, PARAMETERS) {
    add(&objects, -(b != 0));
    return CALL;
}

static void replace(uintptr_t old, uintptr_t new, int64_t size) {
    pthread_mutex_lock(&mutex);
    for (int at = 0; at < MOST_ALLOCATIONS; at++) {
        if (allocations[at].handle == old) {
            bytes += size - allocations[at].size;
            allocations[at].handle = new;
            allocations[at].size = size;
            break;
        }
    }
    pthread_mutex_unlock(&mutex);
}

static int32_t allocate(Function real, PARAMETERS) {
    const int64_t size = ((const int64_t *) b)[2];  // VkMemoryAllocateInfo.allocationSize
    const int32_t result = size > budget - bytes ? OUT_OF_DEVICE_MEMORY : create(real, a, b, c, d, e, f);
    if (result == 0) {
        replace(0, *(const uintptr_t *) d, size);
    }
    return result;
}

static int32_t release(Function real, PARAMETERS) {
    replace(b, 0, 0);
    return destroy(real, a, b, c, d, e, f);
}

#define OBJECT(X, kind) X(Create##kind, create) X(Destroy##kind, destroy)
#define FUNCTIONS(X)                                                                                              \
    OBJECT(X, Buffer) OBJECT(X, CommandPool) OBJECT(X, DescriptorPool) OBJECT(X, Event) OBJECT(X, Fence)          \
    OBJECT(X, PipelineLayout) OBJECT(X, Semaphore) OBJECT(X, ShaderModule)                                        \
    X(CreateComputePipelines, create) X(DestroyPipeline, destroy) X(AllocateMemory, allocate)                     \
    X(FreeMemory, release) X(MapMemory, refusable) X(BindBufferMemory, refusable)                                 \
    X(AllocateCommandBuffers, refusable) X(AllocateDescriptorSets, refusable) X(BeginCommandBuffer, refusable)    \
    X(EndCommandBuffer, refusable) X(QueueSubmit, submit) X(QueueWaitIdle, await) X(WaitForFences, await)         \
    X(GetFenceStatus, await) X(CreateDevice, start)

#define DEFINE(name, behaviour)  \
    static Function real_##name; \
    static int32_t name(PARAMETERS) { return behaviour(real_##name, a, b, c, d, e, f); }
FUNCTIONS(DEFINE)

Function vkGetInstanceProcAddr(void * instance, const char * wanted) {
    Function (*find)(void *, const char *) = dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr");
    const Function real = find(instance, wanted);
#define INTERCEPT(name, behaviour) \
    if (real && strcmp(wanted, "vk" #name) == 0) { real_##name = real; return name; }
    FUNCTIONS(INTERCEPT)
    return real;
}
