/* A stand-in for libnvidia-ml, so that the real pynvml runs without a GPU.
 *
 * Eight GPUs, listed against their PCI order. The one on bus b draws 100 b watts.
 * FAKE_NVML_DENIED is a mask of buses that a cgroup withholds, FAKE_NVML_THROTTLE the throttle mask, and a
 * GPU falls off the bus when the file FAKE_NVML_LOST exists. Like a driver before 535, it has no
 * nvmlDeviceGetCurrentClocksEventReasons. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, NO_PERMISSION = 4, NOT_FOUND = 6, LOST = 15, VERSION_MISMATCH = 25, GPUS = 8 };
typedef unsigned long long u64;
typedef size_t Bus;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; } Pci;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;

static long setting(const char *name) { return getenv(name) ? strtol(getenv(name), NULL, 0) : 0; }
static int denied(Bus bus) { return setting("FAKE_NVML_DENIED") >> bus & 1; }
static int state(void) { return getenv("FAKE_NVML_LOST") && !access(getenv("FAKE_NVML_LOST"), F_OK) ? LOST : OK; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "Unknown Error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "530.30.02"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return OK; }
int nvmlDeviceGetName(Bus bus, char *text, unsigned size) { snprintf(text, size, "Fake H100"); return OK; }
int nvmlDeviceGetPciInfo_v3(Bus bus, Pci *pci) { pci->bus = bus; return OK; }
int nvmlDeviceGetPowerUsage(Bus bus, unsigned *milliwatts) { *milliwatts = bus * 100000; return state(); }
int nvmlDeviceGetClockInfo(Bus bus, int type, unsigned *mhz) { *mhz = type == 1 ? 1980 : 2619; return state(); }
int nvmlDeviceGetTemperature(Bus bus, int sensor, unsigned *celsius) { *celsius = 61; return state(); }
int nvmlDeviceGetUtilizationRates(Bus bus, unsigned *rates) { rates[0] = 97, rates[1] = 40; return state(); }

int nvmlDeviceGetCurrentClocksThrottleReasons(Bus bus, u64 *mask) {
    *mask = setting("FAKE_NVML_THROTTLE");
    return state();
}

int nvmlDeviceGetUUID(Bus bus, char *text, unsigned size) {
    snprintf(text, size, "GPU-%08zx-0000-0000-0000-000000000000", bus);
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Bus *bus) {
    *bus = GPUS - index;
    return denied(*bus) ? NO_PERMISSION : OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Bus *bus) {
    return sscanf(uuid, "GPU-%8zx", bus) == 1 && *bus >= 1 && *bus <= GPUS && !denied(*bus) ? OK : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo_v2(Bus bus, Memory *memory) {
    if (memory->version != (sizeof(Memory) | 2 << 24)) return VERSION_MISMATCH;
    memory->total = 81559ULL << 20, memory->reserved = 500ULL << 20, memory->used = (u64)bus << 20;
    return OK;
}

int nvmlDeviceGetTotalEnergyConsumption(Bus bus, u64 *millijoules) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *millijoules = (now.tv_sec + now.tv_nsec / 1e9) * bus * 100000;
    return state();
}
