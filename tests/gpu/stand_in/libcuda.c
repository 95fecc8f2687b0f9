// A stand-in for the driver's virtual memory calls, over memfds. It is compiled against the real cuda.h, so it reads
// each argument and struct as the driver would, and it refuses what that header forbids.
#define _GNU_SOURCE
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define GRANULE (2u << 20)
#define CAPACITY (1ull << 30)
#define FIRST_HANDLE (1ull << 40)  // So that a handle passed as an int is no handle.
#define MOST 16
#define REQUIRE(condition) \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define REQUIRE_INIT() \
  if (initialized_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED

static pid_t initialized_in;
static struct Allocation {
  int fd;
  size_t size;  // 0 while this entry is free.
} allocations[MOST];
static struct Range {
  CUdeviceptr start;
  size_t size;
  int mapped;
} ranges[MOST];

int has_descriptors = 1;

// How many handles and address ranges have not been given back.
int outstanding(void) {
  int count = 0;
  for (int i = 0; i < MOST; i++) count += (allocations[i].size > 0) + (ranges[i].size > 0);
  return count;
}

static struct Allocation* allocation_of(CUmemGenericAllocationHandle handle) {
  return handle - FIRST_HANDLE < MOST && allocations[handle - FIRST_HANDLE].size ? &allocations[handle - FIRST_HANDLE] : 0;
}

static struct Range* range_of(CUdeviceptr start, size_t size) {
  for (int i = 0; i < MOST; i++)
    if (ranges[i].start == start && ranges[i].size == size) return &ranges[i];
  return 0;
}

static CUresult adopt(CUmemGenericAllocationHandle* handle, int fd, size_t size) {
  for (int i = 0; i < MOST; i++) {
    if (allocations[i].size) continue;
    allocations[i] = (struct Allocation){fd, size};
    *handle = FIRST_HANDLE + i;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_OUT_OF_MEMORY;
}

static int is_the_device(CUmemLocation location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == 0;
}

static int is_shareable(const CUmemAllocationProp* prop) {
  static const CUmemAllocationProp zeros;
  return prop->type == CU_MEM_ALLOCATION_TYPE_PINNED && is_the_device(prop->location) &&
         prop->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !prop->win32HandleMetaData &&
         !memcmp(&prop->allocFlags, &zeros.allocFlags, sizeof zeros.allocFlags);
}

const size_t struct_sizes[] = {sizeof(CUmemLocation), sizeof(CUmemAllocationProp), sizeof(CUmemAccessDesc)};

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY     ? "out of memory"
          : error == CUDA_ERROR_NOT_INITIALIZED ? "initialization error"
                                                : "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0);
  if (!initialized_in) initialized_in = getpid();
  REQUIRE_INIT();  // The driver doesn't work in a fork of a process that has used it.
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE_INIT();
  REQUIRE(ordinal == 0);
  *device = 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  REQUIRE_INIT();
  REQUIRE(device == 0);
  REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
          attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
  *value = has_descriptors || attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* prop,
                                       CUmemAllocationGranularity_flags option) {
  REQUIRE_INIT();
  REQUIRE(is_shareable(prop) && option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  *granularity = GRANULE;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* prop,
                     unsigned long long flags) {
  REQUIRE_INIT();
  REQUIRE(size && size % GRANULE == 0 && is_shareable(prop) && flags == 0);
  if (size > CAPACITY) return CUDA_ERROR_OUT_OF_MEMORY;
  int fd = memfd_create("stand-in-gpu", MFD_CLOEXEC);
  REQUIRE(fd >= 0 && ftruncate(fd, size) == 0);
  void* memory = mmap(0, size, PROT_WRITE, MAP_SHARED, fd, 0);
  memset(memory, 0xff, size);  // Nothing promises zeros, and this is NaN in every precision.
  munmap(memory, size);
  return adopt(handle, fd, size);
}

CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  REQUIRE_INIT();
  REQUIRE(allocation_of(handle) && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0);
  *(int*)shareable = dup(allocation_of(handle)->fd);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType type) {
  REQUIRE_INIT();
  struct stat status;
  intptr_t fd = (intptr_t)shareable;
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && fd == (int)fd && fstat(fd, &status) == 0);
  REQUIRE(status.st_size && status.st_size % GRANULE == 0);
  return adopt(handle, dup(fd), status.st_size);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  REQUIRE_INIT();
  struct Allocation* allocation = allocation_of(handle);
  REQUIRE(allocation);
  close(allocation->fd);
  allocation->size = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  REQUIRE_INIT();
  struct Range* range = range_of(0, 0);
  REQUIRE(range && size && size % GRANULE == 0 && alignment == GRANULE && hint == 0 && flags == 0);
  *start = (CUdeviceptr)mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *range = (struct Range){*start, size, 0};
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  REQUIRE_INIT();
  struct Range* range = range_of(start, size);
  struct Allocation* allocation = allocation_of(handle);
  REQUIRE(range && !range->mapped && allocation && allocation->size == size && offset == 0 && flags == 0);
  REQUIRE(mmap((void*)start, size, PROT_NONE, MAP_SHARED | MAP_FIXED, allocation->fd, 0) != MAP_FAILED);
  range->mapped = 1;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t count) {
  REQUIRE_INIT();
  struct Range* range = range_of(start, size);
  REQUIRE(range && range->mapped && count == 1 && is_the_device(access->location));
  int writable = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  REQUIRE(writable || access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ);
  REQUIRE(mprotect((void*)start, size, PROT_READ | (writable ? PROT_WRITE : 0)) == 0);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  REQUIRE_INIT();
  struct Range* range = range_of(start, size);
  REQUIRE(range && range->mapped);
  mmap((void*)start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  range->mapped = 0;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  REQUIRE_INIT();
  struct Range* range = range_of(start, size);
  REQUIRE(range && !range->mapped);
  munmap((void*)start, size);
  *range = (struct Range){0};
  return CUDA_SUCCESS;
}
