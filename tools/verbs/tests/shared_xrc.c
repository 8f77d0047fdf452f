// Three processes: a sender, the owner of an XRC receive QP, and a guest in its domain. The last two have an SRQ each.
// Usage: shared_xrc CASE FILE OTHER_FILE. It aborts when something is not as it should be.
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OWNER, GUEST, SENDER, ROUNDS = 60, LEN = 2500 };
enum { ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static struct {
    pthread_barrier_t all;
    uint32_t qpn[3], srq[2], rkey[2];
    // Both receivers register it, so it shows the order in which they execute.
    uint64_t counter;
    uint32_t counter_key[2];
} *board;

// At the same address in each process.
static struct { char messages[ROUNDS][LEN], written[LEN], read[ROUNDS][LEN]; uint64_t counts[ROUNDS]; } memory;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static char **arguments;

static int is(const char *name) { return !strcmp(arguments[1], name); }
static void meet(void) { pthread_barrier_wait(&board->all); }
// In runs of one to three.
static int receiver_of(int round) { return 0xb1c >> round % 12 & 1; }

static struct ibv_wc completion(void) {
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc));
    return wc;
}

static void expect_event(enum ibv_event_type type, struct ibv_qp *qp) {
    struct ibv_async_event event;
    do {
        assert(!ibv_get_async_event(context, &event) && event.element.qp == qp);
        ibv_ack_async_event(&event);
    } while (event.event_type == IBV_EVENT_COMM_EST);
    assert(event.event_type == type);
}

static struct ibv_xrcd *open_domain(const char *path, int flags) {
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, open(path, O_RDONLY), flags};
    return ibv_open_xrcd(context, &attr);
}

static struct ibv_qp *open_target(struct ibv_xrcd *xrcd) {
    struct ibv_qp_open_attr attr = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = board->qpn[OWNER], .xrcd = xrcd, .qp_type = IBV_QPT_XRC_RECV};
    return ibv_open_qp(context, &attr);
}

static void connect_to(struct ibv_qp *qp, uint32_t peer) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer, .timeout = 19, .retry_cnt = 7, .rnr_retry = 7, .min_rnr_timer = 12, .max_rd_atomic = 8,
        .max_dest_rd_atomic = 8, .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 64}}};
    ibv_query_gid(context, 1, 1, &attr.ah_attr.grh.dgid);
    assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (qp->qp_type == IBV_QPT_XRC_RECV) {
        assert(!ibv_modify_qp(qp, &attr, mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
        return;
    }
    assert(!ibv_modify_qp(qp, &attr, mask));
    attr.qp_state = IBV_QPS_RTS;
    assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN
        | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void post(struct ibv_qp *qp, int to, enum ibv_wr_opcode opcode, void *local, int flags) {
    struct ibv_sge sge = {(uintptr_t)local, LEN, mr->lkey};
    struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags,
        .wr.rdma = {(uintptr_t)memory.written, board->rkey[to]}, .qp_type.xrc.remote_srqn = board->srq[to]};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        sge.length = 8;
        wr.wr.atomic = (typeof(wr.wr.atomic)){(uintptr_t)&board->counter, 1, 0, board->counter_key[to]};
    }
    assert(!ibv_post_send(qp, &wr, &bad));
}

static void send_rounds(struct ibv_qp *qp) {
    for (int round = 0; round < ROUNDS; round++) {
        int to = receiver_of(round);
        memset(memory.messages[round], round + 1, LEN);
        post(qp, to, IBV_WR_SEND, memory.messages[round], 0);
        // The fence keeps it from changing what an earlier READ has yet to read.
        post(qp, to, IBV_WR_RDMA_WRITE, memory.messages[round], round % 2 ? IBV_SEND_FENCE : 0);
        if (round % 2 == 0) post(qp, to, IBV_WR_RDMA_READ, memory.read[round], 0);
        post(qp, to, IBV_WR_ATOMIC_FETCH_AND_ADD, &memory.counts[round], IBV_SEND_SIGNALED);
    }
    for (int round = 0; round < ROUNDS; round++) {
        assert(completion().status == IBV_WC_SUCCESS && memory.counts[round] == round);
        assert(round % 2 || !memcmp(memory.read[round], memory.messages[round], LEN));
    }
}

static void receive_rounds(int role) {
    for (int round = 0; round < ROUNDS; round++) {
        if (receiver_of(round) != role) continue;
        struct ibv_wc wc = completion();
        assert(wc.status == IBV_WC_SUCCESS && wc.wr_id == round && wc.byte_len == LEN && wc.qp_num == board->qpn[OWNER]);
        for (int i = 0; i < LEN; i++) assert(memory.messages[round][i] == round + 1);
    }
}

static int is_traffic(void) { return is("traffic") || is("handover"); }

static void sender(pid_t receivers[2]) {
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_SEND, .send_cq = cq, .cap = {4 * ROUNDS, 0, 1},
        .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
    struct ibv_qp *qp = ibv_create_qp_ex(context, &init);
    board->qpn[SENDER] = qp->qp_num;
    assert(!open_domain(arguments[2], 0) && errno == EAGAIN);
    meet();
    meet();
    assert(!open_domain(arguments[2], O_CREAT | O_EXCL) && errno == EINVAL);
    connect_to(qp, board->qpn[OWNER]);
    meet();
    meet();
    int killed = is("guest-killed") ? GUEST : is("owner-killed") ? OWNER : -1, status;
    if (is_traffic()) send_rounds(qp);
    if (killed >= 0) {
        post(qp, GUEST, IBV_WR_SEND, &memory, IBV_SEND_SIGNALED);
        assert(completion().status == IBV_WC_SUCCESS);
        meet();
        assert(!kill(receivers[killed], SIGKILL) && waitpid(receivers[killed], NULL, 0) > 0);
    }
    if (!is_traffic() && killed != OWNER) {
        if (is("bad-key")) board->rkey[GUEST] = board->rkey[OWNER];
        post(qp, GUEST, is("bad-key") ? IBV_WR_RDMA_WRITE : IBV_WR_SEND, &memory, IBV_SEND_SIGNALED);
        assert(completion().status == IBV_WC_REM_ACCESS_ERR);
    }
    if (killed < 0) meet(), meet();
    while (wait(&status) > 0) assert(status == 0);
    // The domain has gone with its last process.
    assert(open_domain(arguments[2], O_CREAT | O_EXCL));
}

static void receiver(int role) {
    meet();
    struct ibv_xrcd *xrcd = open_domain(arguments[role == GUEST && is("other-file") ? 3 : 2], O_CREAT);
    struct ibv_srq_init_attr_ex wanted = {.attr = {ROUNDS, 1}, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = xrcd, .cq = cq,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ};
    struct ibv_srq *srq = ibv_create_srq_ex(context, &wanted);
    assert(srq && !ibv_get_srq_num(srq, &board->srq[role]) && ibv_close_xrcd(xrcd) == EBUSY);
    board->rkey[role] = mr->rkey;
    board->counter_key[role] = ibv_reg_mr(pd, &board->counter, 8, ALL)->rkey;
    for (int round = 0; round < ROUNDS; round++) {
        struct ibv_sge sge = {(uintptr_t)memory.messages[round], LEN, mr->lkey};
        struct ibv_recv_wr *bad, wr = {.wr_id = round, .sg_list = &sge, .num_sge = 1};
        assert(receiver_of(round) != role || !ibv_post_srq_recv(srq, &wr, &bad));
    }
    struct ibv_qp_init_attr_ex init = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    struct ibv_qp *qp = role == OWNER ? ibv_create_qp_ex(context, &init) : NULL;
    if (qp) board->qpn[OWNER] = qp->qp_num;
    meet();
    if (role == GUEST) {
        qp = open_target(xrcd);
        assert(!qp == is("other-file"));
    }
    meet();
    if (role == (is("handover") ? GUEST : OWNER)) connect_to(qp, board->qpn[SENDER]);
    else if (is("handover")) assert(!ibv_destroy_qp(qp)), qp = NULL;
    meet();

    int is_one_killed = strstr(arguments[1], "killed") != NULL;
    if (is_one_killed) {
        assert(role == OWNER || completion().status == IBV_WC_SUCCESS);
        meet();
    }
    if (is_traffic()) receive_rounds(role);
    else if (is(role == GUEST ? "guest-killed" : "owner-killed")) pause();
    else if (qp) expect_event(is("owner-killed") ? IBV_EVENT_QP_FATAL : IBV_EVENT_QP_ACCESS_ERR, qp);
    if (is_one_killed) return;
    meet();
    if (qp) {
        struct ibv_qp_attr attr;
        assert(!ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_DEST_QPN, (struct ibv_qp_init_attr *)&init));
        assert(attr.qp_state == (is_traffic() ? IBV_QPS_RTR : IBV_QPS_ERR) && attr.dest_qp_num == board->qpn[SENDER]);
        assert(!ibv_destroy_qp(qp));
        assert(!is("handover") || !open_target(xrcd));
    }
    meet();
    assert(!ibv_destroy_srq(srq) && !ibv_close_xrcd(xrcd));
}

int main(int argc, char **argv) {
    arguments = argv;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->all, &shared, 3);
    pid_t receivers[2];
    int role = OWNER;
    while (role < SENDER && (receivers[role] = fork())) role++;
    if (role != SENDER) prctl(PR_SET_PDEATHSIG, SIGKILL);
    context = ibv_open_device(*ibv_get_device_list(NULL));
    pd = ibv_alloc_pd(context);
    cq = ibv_create_cq(context, 4 * ROUNDS, NULL, NULL, 0);
    mr = ibv_reg_mr(pd, &memory, sizeof memory, ALL);
    if (role == SENDER) sender(receivers);
    else receiver(role);
}
