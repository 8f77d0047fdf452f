// What a program may expect of a stream socket, with both ends in one process.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { LONG = 3000017 };
static struct sockaddr_in address = {.sin_family = AF_INET};
static int listener, client, server;
static char text[16];

static int await(int fd, short events) {
    struct pollfd asked = {fd, events, 0};
    assert(rpoll(&asked, 1, -1) == 1);
    return asked.revents;
}

static int error_of(int fd) {
    int error;
    assert(!rgetsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}));
    return error;
}

static int begin_connecting(void) {
    int fd = rsocket(AF_INET, SOCK_STREAM, 0);
    assert(!rfcntl(fd, F_SETFL, O_NONBLOCK));
    assert(rconnect(fd, (void *)&address, sizeof address) == -1 && errno == EINPROGRESS);
    return fd;
}

static void connect_without_blocking(void) {
    struct sockaddr_in seen, own;
    client = begin_connecting();
    assert(await(listener, POLLIN) == POLLIN);
    server = raccept(listener, (void *)&seen, &(socklen_t){sizeof seen});
    assert(await(client, POLLOUT) == POLLOUT && !error_of(client));
    assert(!rgetsockname(client, (void *)&own, &(socklen_t){sizeof own}));
    assert(seen.sin_port == own.sin_port && seen.sin_addr.s_addr == own.sin_addr.s_addr);
    assert(rread(client, text, 1) == -1 && errno == EAGAIN);
    assert(!rfcntl(client, F_SETFL, 0));
}

static void gather_peek_and_scatter(void) {
    assert(rwritev(client, (struct iovec[]){{"one", 3}, {"", 0}, {"two", 3}}, 3) == 6);
    assert(rrecv(server, text, 2, MSG_PEEK) == 2 && !memcmp(text, "on", 2));
    struct msghdr message = {.msg_iov = (struct iovec[]){{text + 4, 2}, {text, 4}}, .msg_iovlen = 2};
    assert(rrecvmsg(server, &message, MSG_WAITALL) == 6 && !memcmp(text, "etwoon", 6));
}

static void wait_beside_a_pipe(void) {
    int ends[2];
    fd_set set;
    assert(!pipe(ends) && write(ends[1], "x", 1) == 1);
    FD_ZERO(&set);
    FD_SET(ends[0], &set);
    FD_SET(server, &set);
    assert(rselect(FD_SETSIZE, &set, NULL, NULL, NULL) == 1 && FD_ISSET(ends[0], &set) && !FD_ISSET(server, &set));

    // The headers of rdma-core 44 lack these.
    int (*create)(int) = dlsym(RTLD_DEFAULT, "repoll_create");
    int (*control)(int, int, int, struct epoll_event *) = dlsym(RTLD_DEFAULT, "repoll_ctl");
    int (*wait)(int, struct epoll_event *, int, int) = dlsym(RTLD_DEFAULT, "repoll_wait");
    struct epoll_event event = {EPOLLIN, {.u64 = 42}}, ready[2];
    int epoll = create(0);
    assert(!control(epoll, EPOLL_CTL_ADD, server, &event) && wait(epoll, ready, 2, 1) == 0);
    assert(rwrite(client, "y", 1) == 1);
    assert(wait(epoll, ready, 2, -1) == 1 && ready[0].data.u64 == 42 && ready[0].events == EPOLLIN);
    assert(rread(server, text, 9) == 1 && !rclose(epoll));
}

static void *send_and_shut(void *bytes) {
    assert(rwrite(client, bytes, LONG) == LONG && !rshutdown(client, SHUT_WR));
    return NULL;
}

static void stream_more_than_the_ring_holds(void) {
    char *sent = malloc(LONG), *received = malloc(LONG + 1);
    for (int index = 0; index < LONG; index++) sent[index] = rand();
    pthread_t sender;
    assert(!pthread_create(&sender, NULL, send_and_shut, sent));
    assert(rrecv(server, received, LONG + 1, MSG_WAITALL) == LONG && !memcmp(sent, received, LONG));
    assert(!pthread_join(sender, NULL));
}

static void answer_and_close(void) {
    assert(rread(server, text, 1) == 0);
    assert(rwrite(client, "z", 1) == -1 && errno == EPIPE);
    assert(rwrite(server, "last", 4) == 4 && !rclose(server));
    assert(rrecv(client, text, 9, MSG_WAITALL) == 4 && rread(client, text, 1) == 0 && !rclose(client));
    assert(rread(client, text, 1) == -1 && errno == EBADF);
}

int main(void) {
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    listener = rsocket(AF_INET, SOCK_STREAM, 0);
    assert(!rbind(listener, (void *)&address, sizeof address) && !rlisten(listener, 1));
    assert(!rgetsockname(listener, (void *)&address, &(socklen_t){sizeof address}) && address.sin_port);
    connect_without_blocking();
    gather_peek_and_scatter();
    wait_beside_a_pipe();
    stream_more_than_the_ring_holds();
    answer_and_close();
    assert(!rclose(listener));
    int refused = begin_connecting();
    assert(await(refused, POLLOUT) & POLLERR && error_of(refused) == ECONNREFUSED);
    assert(rsocket(AF_INET, SOCK_DGRAM, 0) == -1 && errno == EOPNOTSUPP);
}
