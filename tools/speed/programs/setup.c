// setup qps COUNT | cm COUNT | regions COUNT BYTES STRIDE | calls COUNT REGIONS: prints the mean microseconds of each kind of work.
#include <arpa/inet.h>
#include <assert.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, PORT = 7174 };
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp_init_attr shape = {.cap = {16, 16, 1, 1}, .qp_type = IBV_QPT_RC};

static void lap(const char *work, int count) {
    static double last;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double now = time.tv_sec + time.tv_nsec * 1e-9;
    if (work) printf("%s %f\n", work, (now - last) * 1e6 / count);
    last = now;
}

static void open_device(void) {
    assert(context = *rdma_get_devices(NULL));
    assert(pd = ibv_alloc_pd(context));
    assert(shape.send_cq = shape.recv_cq = cq = ibv_create_cq(context, 64, NULL, NULL, 0));
}

static void send_through(struct ibv_qp *qp) {
    struct ibv_send_wr empty = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, *bad;
    struct ibv_wc completion;
    assert(!ibv_post_send(qp, &empty, &bad));
    while (!ibv_poll_cq(cq, 1, &completion)) {}
    assert(completion.status == IBV_WC_SUCCESS);
}

static void by_hand(int count) {
    struct ibv_qp **qps = calloc(count, sizeof *qps);
    open_device();
    lap(NULL, 0);
    for (int i = 0; i < count; i++) assert(qps[i] = ibv_create_qp(pd, &shape));
    for (int i = 0; i < count; i++) {
        struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ACCESS, .path_mtu = IBV_MTU_1024,
                                 .dest_qp_num = qps[count - 1 - i]->qp_num, .timeout = 14, .retry_cnt = 7,
                                 .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}}};
        assert(!ibv_query_gid(context, 1, 1, &to.ah_attr.grh.dgid));
        assert(!ibv_modify_qp(qps[i], &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
        to.qp_state = IBV_QPS_RTR;
        assert(!ibv_modify_qp(qps[i], &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
        to.qp_state = IBV_QPS_RTS;
        assert(!ibv_modify_qp(qps[i], &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                               IBV_QP_MAX_QP_RD_ATOMIC));
    }
    for (int i = 0; i < count; i++) send_through(qps[i]);
    for (int i = 0; i < count; i++) assert(!ibv_destroy_qp(qps[i]));
    lap("qp", count);
}

static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    assert(!rdma_get_cm_event(channel, &event) && event->event == type);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

static void serve(int count, struct sockaddr *address, int ready) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *id;
    struct rdma_cm_event *event;
    open_device();
    assert(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, address) && !rdma_listen(id, 128));
    prctl(PR_SET_PDEATHSIG, SIGKILL), close(ready);
    while (count && !rdma_get_cm_event(channel, &event)) {
        enum rdma_cm_event_type type = event->event;
        id = event->id;
        rdma_ack_cm_event(event);
        if (type == RDMA_CM_EVENT_CONNECT_REQUEST) assert(!rdma_create_qp(id, pd, &shape) && !rdma_accept(id, NULL));
        if (type == RDMA_CM_EVENT_DISCONNECTED) rdma_disconnect(id), rdma_destroy_qp(id), rdma_destroy_id(id), count--;
    }
    exit(count);
}

static void by_cm(int count) {
    struct sockaddr_in address = {AF_INET, htons(PORT), {htonl(INADDR_LOOPBACK)}};
    struct rdma_cm_id **ids = calloc(count, sizeof *ids);
    int ready[2], status;
    assert(!pipe(ready));
    if (!fork()) serve(count, (void *)&address, ready[1]);
    close(ready[1]), assert(!read(ready[0], &status, 1));
    open_device();
    struct rdma_event_channel *channel = rdma_create_event_channel();
    lap(NULL, 0);
    for (int i = 0; i < count; i++) {
        assert(!rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP) && !rdma_resolve_addr(ids[i], NULL, (void *)&address, 2000));
        assert(!rdma_resolve_route(expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED), 2000));
        assert(!rdma_create_qp(expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED), pd, &shape) && !rdma_connect(ids[i], NULL));
        expect(channel, RDMA_CM_EVENT_ESTABLISHED);
    }
    for (int i = 0; i < count; i++) send_through(ids[i]->qp);
    for (int i = 0; i < count; i++) {
        assert(!rdma_disconnect(ids[i]));
        rdma_destroy_qp(expect(channel, RDMA_CM_EVENT_DISCONNECTED)), rdma_destroy_id(ids[i]);
    }
    assert(wait(&status) > 0 && !status);
    lap("qp", count);
}

static void regions(int count, size_t bytes, size_t stride) {
    struct ibv_mr **all = calloc(count, sizeof *all);
    char *start = memset(malloc(count * bytes), 1, count * bytes);
    open_device();
    lap(NULL, 0);
    for (int i = 0; i < count; i++) assert(all[i] = ibv_reg_mr(pd, start + i * stride, bytes, ACCESS));
    for (int i = 0; i < count; i++) assert(!ibv_dereg_mr(all[i]));
    lap("region", count);
    for (int i = 0; i < count; i++) assert(!mlock(start + i * stride, bytes) && !munlock(start + i * stride, bytes));
    lap("mlock", count);
}

// Each region is 16 times as large as the one before, since every such size costs `free` a look-up.
static void calls(int count, int registered) {
    if (registered) open_device();
    for (size_t i = 0, bytes = 16; i < registered; i++, bytes *= 16) assert(ibv_reg_mr(pd, malloc(bytes), bytes, ACCESS));
    lap(NULL, 0);
    for (int i = 0; i < 100 * count; i++) {
        void *volatile block = malloc(16 + i % 1000);
        free(block);
    }
    lap("malloc", 100 * count);
    for (int i = 0; i < count; i++) assert(!munmap(mmap(NULL, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1 << 20));
    lap("mmap", count);
    for (int i = 0; i < count; i++) assert(!close(open("/etc/passwd", O_RDONLY)));
    lap("open", count);
}

int main(int argc, char **argv) {
    int count = atoi(argv[2]);
    if (!strcmp(argv[1], "qps")) by_hand(count);
    if (!strcmp(argv[1], "cm")) by_cm(count);
    if (!strcmp(argv[1], "regions")) regions(count, atol(argv[3]), atol(argv[4]));
    if (!strcmp(argv[1], "calls")) calls(count, atoi(argv[3]));
}
