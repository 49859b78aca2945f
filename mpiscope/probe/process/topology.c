#include <stdlib.h>

#include "process/probe.h"

RARE void count_neighbors(MPI_Comm handle, int *indegree, int *outdegree) {
    int topology = MPI_UNDEFINED, rank, weighted;
    *indegree = *outdegree = 0;
    REAL(Topo_test)(handle, &topology);
    if (topology == MPI_CART) {
        REAL(Cartdim_get)(handle, indegree);
        *outdegree = *indegree *= 2;
    } else if (topology == MPI_GRAPH) {
        REAL(Comm_rank)(handle, &rank);
        REAL(Graph_neighbors_count)(handle, rank, indegree);
        *outdegree = *indegree;
    } else if (topology == MPI_DIST_GRAPH) {
        REAL(Dist_graph_neighbors_count)(handle, indegree, outdegree, &weighted);
    }
}

RARE int *list_neighbors(MPI_Comm handle, int indegree, int outdegree) {
    int topology = MPI_UNDEFINED, rank;
    size_t count = (size_t)indegree + (size_t)outdegree;
    /* The second half takes the weights of a distributed graph. */
    int *sources = calloc(2 * count + 1, sizeof *sources);
    if (sources == NULL || count == 0)
        return sources;
    int *destinations = sources + indegree;
    REAL(Topo_test)(handle, &topology);
    if (topology == MPI_DIST_GRAPH) {
        REAL(Dist_graph_neighbors)(handle, indegree, sources, sources + count, outdegree,
                                   destinations, destinations + count);
        return sources;
    }
    if (topology == MPI_CART) {
        for (int axis = 0; 2 * axis < indegree; axis++)
            REAL(Cart_shift)(handle, axis, 1, &sources[2 * axis], &sources[2 * axis + 1]);
    } else {
        REAL(Comm_rank)(handle, &rank);
        REAL(Graph_neighbors)(handle, rank, indegree, sources);
    }
    memcpy(destinations, sources, (size_t)outdegree * sizeof *sources);
    return sources;
}
