// Checks MPI_Allreduce and MPI_Bcast from 4 bytes to 4 MiB, one MPI_Fetch_and_op, and the registration cache.
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { MOST = 1 << 20 };
static int own[MOST], sum[MOST];

// Each kind of buffer comes back at the same address, so the cache must drop some regions and may use others again.
static void reuse_addresses(int rank) {
    enum { HEAP, TOO_LARGE_FOR_THE_HEAP, MAPPING, KINDS };
    for (int round = 0; round < 3 * KINDS && rank < 2; round++) {
        int kind = round % KINDS, count = kind == HEAP ? 25000 : 80000;
        size_t len = kind == TOO_LARGE_FOR_THE_HEAP ? 64 << 20 : count * sizeof(int);
        int *data = kind == MAPPING ? mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : malloc(len);
        for (int i = 0; i < count; i++) data[i] = rank ? 0 : round + i;
        if (rank == 0) MPI_Send(data, count, MPI_INT, 1, 0, MPI_COMM_WORLD);
        if (rank == 1) MPI_Recv(data, count, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) assert(data[i] == round + i);
        kind == MAPPING ? (void)munmap(data, len) : free(data);
    }
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int count = 1; count <= MOST; count *= 32) {
        for (int i = 0; i < count; i++) own[i] = rank + i;
        MPI_Allreduce(own, sum, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Bcast(own, count, MPI_INT, ranks - 1, MPI_COMM_WORLD);
        for (int i = 0; i < count; i++) assert(sum[i] == ranks * i + ranks * (ranks - 1) / 2 && own[i] == ranks - 1 + i);
    }
    reuse_addresses(rank);
    long *counter, one = 1, before;
    MPI_Win window;
    MPI_Win_allocate(sizeof one, sizeof one, MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &window);
    *counter = 0;
    MPI_Win_fence(0, window);
    MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, window);
    MPI_Win_fence(0, window);
    assert(before < ranks && *counter == (rank ? 0 : ranks));
    MPI_Win_free(&window);
    printf("rank %d of %d: ok\n", rank, ranks);
    return MPI_Finalize();
}
