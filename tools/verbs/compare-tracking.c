// Compares the ways to notice that registered memory has gone: what each can do here, and its CPU time.
// cc -O2 -pthread tools/verbs/compare-tracking.c -libverbs && softroce run -- ./a.out
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, REGION = 1 << 20, RW = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

// The best of five rounds.
#define TIME(what, count, ...) do { \
        double best = 1e18; \
        for (int round = 0; round < 5; round++) { \
            double start = now(); \
            for (int step = 0; step < (count); step++) { __VA_ARGS__; __asm__ volatile("" ::: "memory"); } \
            double each = (now() - start) / (count); \
            if (each < best) best = each; \
        } \
        printf("  %-52s %9.0f ns\n", what, best); \
    } while (0)

static void report(const char *what, int has_worked) {
    printf("  %-52s %s\n", what, has_worked ? "yes" : strerror(errno));
}

static void *(*plain_mmap)(void *, size_t, int, int, int, off_t);
static int (*plain_munmap)(void *, size_t);
static void (*plain_free)(void *);

static char *map(size_t len) { return plain_mmap(NULL, len, RW, PRIVATE, -1, 0); }

static int open_userfaultfd(void) {
    int fd = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    struct uffdio_api api = {UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE, 0};
    return fd < 0 || ioctl(fd, UFFDIO_API, &api) ? -1 : fd;
}

static int watch(int fd, void *start, size_t len) {
    struct uffdio_register range = {{(uintptr_t)start, len}, UFFDIO_REGISTER_MODE_MISSING, 0};
    return !ioctl(fd, UFFDIO_REGISTER, &range);
}

static void *read_events(void *fd) {
    struct uffd_msg event;
    while (read((intptr_t)fd, &event, sizeof event) > 0) {}
    return NULL;
}

static void by_userfaultfd(void) {
    puts("userfaultfd");
    int fd = open_userfaultfd();
    report("can be opened", fd >= 0);
    if (fd < 0) return;
    pthread_t reader;
    assert(!pthread_create(&reader, NULL, read_events, (void *)(intptr_t)fd));
    char *region = memset(map(REGION), 1, REGION);
    TIME("watch 1 MiB", 200, assert(watch(fd, region, REGION)));
    report("a registration cache can watch it too", watch(open_userfaultfd(), region, REGION));
    report("watches a mapped file", watch(fd, plain_mmap(NULL, PAGE, RW, MAP_PRIVATE, open("/bin/sh", O_RDONLY), 0), PAGE));
    TIME("map, watch and unmap a page", 200, char *page = map(PAGE); watch(fd, page, PAGE); plain_munmap(page, PAGE));
}

// Private pages cannot be mapped twice, so they are replaced by a copy that is shared.
static void share(char *region) {
    char *copy = plain_mmap(NULL, REGION, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    memcpy(copy, region, REGION);
    assert(mremap(copy, 0, REGION, MREMAP_MAYMOVE | MREMAP_FIXED, region) == region);
    plain_munmap(copy, REGION);
}

static void by_second_mapping(void) {
    puts("a second mapping");
    char *region = memset(map(REGION), 1, REGION);
    report("maps private pages", mremap(region, 0, REGION, MREMAP_MAYMOVE) != MAP_FAILED);
    TIME("replace 1 MiB by shared pages", 20, share(region));
    if (!fork()) _exit(*region = 2);
    wait(NULL);
    printf("  %-52s %s\n", "a forked child's stores then stay its own", *region == 1 ? "yes" : "no");
}

static void by_interposed_calls(void) {
    puts("interposed calls, with 1,000 regions");
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
    for (int index = 0; index < 1000; index++) assert(ibv_reg_mr(pd, malloc(PAGE), PAGE, IBV_ACCESS_LOCAL_WRITE));
    char *region = memset(map(REGION), 1, REGION);
    TIME("ibv_reg_mr and ibv_dereg_mr of 1 MiB", 200, ibv_dereg_mr(ibv_reg_mr(pd, region, REGION, IBV_ACCESS_LOCAL_WRITE)));
    TIME("map and unmap a page", 200, munmap(mmap(NULL, PAGE, RW, PRIVATE, -1, 0), PAGE));
    TIME("malloc and free", 20000, void *volatile block = malloc(64); free(block));
}

int main(void) {
    setbuf(stdout, NULL);
    void *libc = dlopen("libc.so.6", RTLD_LAZY);
    plain_mmap = dlsym(libc, "mmap"), plain_munmap = dlsym(libc, "munmap"), plain_free = dlsym(libc, "free");
    struct iovec from = {memset(map(PAGE), 1, PAGE), PAGE}, to = {map(PAGE), PAGE};
    puts("no tracking");
    TIME("map and unmap a page", 200, plain_munmap(map(PAGE), PAGE));
    TIME("malloc and free", 20000, plain_free(malloc(64)));
    TIME("copy 4 KiB", 2000, memcpy(to.iov_base, from.iov_base, PAGE));
    puts("copies through the kernel");
    TIME("copy 4 KiB", 2000, process_vm_readv(getpid(), &to, 1, &from, 1, 0));
    by_second_mapping();
    by_userfaultfd();
    by_interposed_calls();
}
