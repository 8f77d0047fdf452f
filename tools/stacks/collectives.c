// Checks MPI_Allreduce and MPI_Bcast from 4 bytes to 4 MiB, and one MPI_Fetch_and_op.
#include <assert.h>
#include <mpi.h>
#include <stdio.h>

enum { MOST = 1 << 20 };
static int own[MOST], sum[MOST];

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
