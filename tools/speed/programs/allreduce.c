// allreduce BYTES ROUNDS...: prints each size with the mean microseconds of one MPI_Allreduce, and checks the sums.
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int at = 1; at + 1 < argc; at += 2) {
        int count = atoi(argv[at]) / sizeof(int), rounds = atoi(argv[at + 1]);
        int *own = malloc(count * sizeof(int)), *sum = malloc(count * sizeof(int));
        for (int i = 0; i < count; i++) own[i] = rank + i;
        double start = 0;
        // The first tenth connects and registers.
        for (int round = -rounds / 10 - 1; round < rounds; round++) {
            if (round == 0) start = MPI_Wtime();
            own[0] = own[count - 1] = round;
            MPI_Allreduce(own, sum, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            assert(sum[0] == ranks * round && sum[count - 1] == ranks * round);
        }
        double took = MPI_Wtime() - start;
        for (int i = 1; i < count - 1; i++) assert(sum[i] == ranks * i + ranks * (ranks - 1) / 2);
        if (rank == 0) printf("%s %f\n", argv[at], took * 1e6 / rounds);
        free(own), free(sum);
    }
    return MPI_Finalize();
}
