"""Why a run has stopped: evidence, needs, the wait-for graph, causes, and the words for them."""
