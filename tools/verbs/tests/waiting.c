// Waits for completion events, in the way that its argument names. It prints how many it has had.
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>

#include "connect.h"

enum { ROUNDS = 2000 };
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static sem_t taken;
static _Atomic int events;

// The QP is its own peer.
static void set_up(void) {
    struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
    channel = ibv_create_comp_channel(context);
    cq = ibv_create_cq(context, 8, NULL, channel, 0);
    struct ibv_qp_init_attr kind = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {4, 4}, .sq_sig_all = 1};
    qp = ibv_create_qp(ibv_alloc_pd(context), &kind);
    connect_qp(qp, qp);
}

static void post(void) {
    struct ibv_send_wr empty = {.opcode = IBV_WR_RDMA_WRITE}, *bad;
    assert(!ibv_req_notify_cq(cq, 0) && !ibv_post_send(qp, &empty, &bad));
}

// Returns errno, or 0.
static int take(void) {
    struct ibv_cq *which;
    struct ibv_wc done;
    void *context;
    if (ibv_get_cq_event(channel, &which, &context)) return errno;
    ibv_ack_cq_events(which, 1);
    assert(ibv_poll_cq(which, 1, &done) == 1 && done.status == IBV_WC_SUCCESS);
    events++;
    return 0;
}

static int is_readable(int milliseconds) { return poll(&(struct pollfd){channel->fd, POLLIN}, 1, milliseconds); }

static void *take_for_main(void *unused) {
    for (;;) assert(!take() && !sem_post(&taken));
}

// Its event is there before it asks, so it never has to sleep.
static void *take_when_cancelled(void *unused) {
    pthread_cancel(pthread_self());
    take();
    return NULL;
}

static void ignore(int signal) {}

int main(int argc, char **argv) {
    pthread_t threads[2];
    void *end;
    set_up();
    sem_init(&taken, 0, 0);
    int shares = !strcmp(argv[1], "threads"), mixes = !strcmp(argv[1], "mixed");
    for (int i = 0; i < 2 * shares; i++) pthread_create(&threads[i], NULL, take_for_main, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        post();
        if (mixes && round % 50 == 49) assert(is_readable(60000));
        assert(!(shares ? sem_wait(&taken) : take()));
        assert(!is_readable(0));
    }
    for (int i = 0; i < 2 * shares; i++) assert(!pthread_cancel(threads[i]) && !pthread_join(threads[i], NULL));
    if (!strcmp(argv[1], "non-blocking")) {
        fcntl(channel->fd, F_SETFL, O_NONBLOCK);
        assert(take() == EAGAIN);
    } else if (!strcmp(argv[1], "signal")) {
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL);
        assert(take() == EINTR);
    } else if (!strcmp(argv[1], "cancel")) {
        post();
        assert(is_readable(60000));
        pthread_create(threads, NULL, take_when_cancelled, NULL);
        assert(!pthread_join(*threads, &end) && end == PTHREAD_CANCELED && is_readable(0));
    }
    printf("%d events\n", events);
}
