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
