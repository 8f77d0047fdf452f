// Takes registered memory away, and then uses it: lost_memory HOW OPERATION [odp|implicit].
// Prints the region's key, the status of the first completion, and whether other memory stayed as it was.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "connect.h"

static const char *how;
static struct ibv_cq *cq;
static struct ibv_qp *sender, *target;
static struct ibv_mr *own;
static char data[64] = "data";
#define IS(name) (!strcmp(how, name))

static char *map(void *at, size_t len, int flags) {
    char *start = mmap(at, len, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
    assert(start != MAP_FAILED);
    return start;
}

static struct ibv_pd *set_up(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*devices));
    ibv_free_device_list(devices);
    cq = ibv_create_cq(pd->context, 8, NULL, NULL, 0);
    struct ibv_qp_init_attr kind = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}, .sq_sig_all = 1};
    sender = ibv_create_qp(pd, &kind);
    target = ibv_create_qp(pd, &kind);
    connect_qp(sender, target);
    connect_qp(target, sender);
    own = ibv_reg_mr(pd, data, sizeof data, ALL);
    return pd;
}

static int status(void) {
    struct ibv_wc done;
    while (!ibv_poll_cq(cq, 1, &done)) {}
    return done.status;
}

// The region is the target of write, read and add, and the local buffer of gather, scatter and receive.
static int use(const char *operation, uintptr_t at, uint32_t key) {
    struct ibv_sge theirs = {at, 8, key}, ours = {(uintptr_t)data, 8, own->lkey};
    struct ibv_send_wr *bad, request = {.sg_list = &ours, .num_sge = 1, .wr.rdma = {at, key}};
    struct ibv_recv_wr *bad_receive, receive = {.sg_list = &theirs, .num_sge = 1};
    if (!strcmp(operation, "gather") || !strcmp(operation, "scatter")) {
        request.sg_list = &theirs;
        request.wr.rdma.remote_addr = ours.addr;
        request.wr.rdma.rkey = own->rkey;
    }
    if (!strcmp(operation, "read") || !strcmp(operation, "scatter")) request.opcode = IBV_WR_RDMA_READ;
    if (!strcmp(operation, "add")) {
        request.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
        request.wr.atomic.compare_add = 1;
        request.wr.atomic.rkey = key;
    }
    if (!strcmp(operation, "receive")) {
        request.opcode = IBV_WR_SEND;
        assert(!ibv_post_recv(target, &receive, &bad_receive));
    }
    assert(!ibv_post_send(sender, &request, &bad));
    return status();
}

static atomic_int written;

static void *write_until_refused(void *region) {
    struct ibv_mr *mr = region;
    int outcome;
    while (!(outcome = use("write", (uintptr_t)mr->addr, mr->rkey))) written++;
    return (void *)(intptr_t)outcome;
}

int main(int count, char **words) {
    how = words[1];
    struct ibv_pd *pd = set_up();
    size_t page = sysconf(_SC_PAGESIZE), len = IS("free-large") || IS("realloc-large") ? 1 << 20 : 2 * page;
    char *start, *other = NULL;
    if (!strncmp(how, "free", 4) || !strncmp(how, "realloc", 7)) {
        start = calloc(1, len);
    } else if (IS("shmdt")) {
        int segment = shmget(IPC_PRIVATE, len, 0600);
        start = shmat(segment, NULL, 0);
        assert(!shmctl(segment, IPC_RMID, NULL));
    } else {
        start = map(NULL, 2 * len, IS("discard-shared") ? MAP_SHARED : MAP_PRIVATE);
    }
    uintptr_t at = (uintptr_t)start;
    int access = ALL | (count > 3 ? IBV_ACCESS_ON_DEMAND : 0);
    int is_implicit = count > 3 && !strcmp(words[3], "implicit");
    struct ibv_mr *mr = is_implicit ? ibv_reg_mr(pd, NULL, SIZE_MAX, access) : ibv_reg_mr(pd, start, len, access);
    assert(mr);
    pthread_t writer;

    if (IS("race")) {
        assert(!pthread_create(&writer, NULL, write_until_refused, mr));
        while (written < 100) sched_yield();
    }
    if (IS("munmap") || IS("reuse") || IS("register-again") || IS("race")) assert(!munmap(start, len));
    if (IS("syscall")) assert(!syscall(SYS_munmap, start, len));
    if (IS("reuse") || IS("replace") || IS("register-again")) other = map(start, len, MAP_PRIVATE | MAP_FIXED);
    if (IS("register-again")) mr = ibv_reg_mr(pd, start, len, ALL);
    if (IS("unmap-other-page")) assert(!munmap(start + page, page));
    if (IS("calls-that-fail")) assert(munmap(start + 1, len) && mprotect(start, len, 0x70000000) &&
                                      mremap(start, len, 2 * len, 0) == MAP_FAILED);
    if (IS("mremap")) other = mremap(start, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, start + len);
    if (IS("grow-in-place")) assert(!munmap(start + len, len) && mremap(start, len, 2 * len, MREMAP_MAYMOVE) == start);
    if (IS("read-only") || IS("unprotect")) assert(!mprotect(start, len, PROT_READ));
    if (IS("no-access")) assert(!mprotect(start, len, PROT_NONE));
    if (IS("unprotect")) assert(!mprotect(start, len, PROT_READ | PROT_WRITE));
    if (IS("discard") || IS("discard-shared")) assert(!madvise(start, len, MADV_DONTNEED));
    if (IS("shmdt")) assert(!shmdt(start));
    if (IS("free") || IS("free-large")) {
        free(start);
        other = calloc(1, len);
    }
    if (IS("realloc") || IS("realloc-large")) {
        other = realloc(start, 8 * len);
    }
    // As a registration cache does: the block comes back from malloc, and its region is used again.
    if (IS("free-and-cache")) {
        for (int tries = 0; tries == 0 || (uintptr_t)start != at; tries++) {
            assert(tries < 10000);
            free(start);
            start = malloc(len);
            assert(ibv_reg_mr(pd, start, len, ALL));
        }
    }
    // The block is at the top of the heap, which shrinks once a larger one has pushed it out of the quarantine.
    if (IS("free-and-trim")) {
        assert(mallopt(M_MMAP_THRESHOLD, 32 << 20));
        // The library's own blocks go into this hole, and not above ours.
        char *volatile hole = malloc(1 << 20), *larger = malloc(17 << 20);
        free(hole);
        assert(ibv_reg_mr(pd, larger, 1, ALL));
        start = malloc(2 << 20);
        at = (uintptr_t)start + (1 << 20);
        mr = ibv_reg_mr(pd, (void *)at, page, ALL);
        free(start);
        free(larger);
        assert((uintptr_t)sbrk(0) < at);
    }
    // A registration cache patches what dlsym gives, and must get the function that glibc itself calls.
    if (IS("dlsym")) assert(dlsym(RTLD_DEFAULT, "munmap") == dlsym(dlopen("libc.so.6", RTLD_LAZY), "munmap"));
    if (IS("fork")) {
        if (!fork()) _exit(munmap(start, len));
        wait(NULL);
    }

    void *outcome;
    if (IS("race")) {
        assert(!pthread_join(writer, &outcome));
    } else {
        outcome = (void *)(intptr_t)use(words[2], at, mr->rkey);
    }
    printf("0x%08x %d %s\n", mr->rkey, (int)(intptr_t)outcome, other && *other ? "written" : "untouched");
    fflush(stdout);
    _exit(0);
}
