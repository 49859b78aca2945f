/* Finds a group's members in the job in linear time, if they are evenly spaced, as most are.
 *
 * Open MPI searches the whole of one group for each rank of another, which would make every new
 * communicator quadratic. So the next members are guessed, and sought only among the guesses. */
#pragma once

#include <stddef.h>

enum { MOST_GUESSES = 32 };

/* For each of `count` members from `first` on: its index among `count` candidates, or without
 * candidates its rank in the job. That is negative if it is not there. */
typedef void member_search(void *context, int first, int count, const int *candidates, int *found);

static inline void find_regular_ranks(int *ranks, int count, int job_size, member_search *search,
                                      void *context) {
    int guesses[MOST_GUESSES], found[MOST_GUESSES];
    for (int done = 0, most = 1; done < count;) {
        long last = done > 0 ? ranks[done - 1] : -1, step = done > 1 ? last - ranks[done - 2] : 1;
        int made = 0, right = 0;
        for (long next = last + step; step != 0 && next >= 0 && next < job_size; next += step) {
            guesses[made++] = (int)next;
            if (made == most || done + made == count)
                break;
        }
        if (made > 0)
            search(context, done, made, guesses, found);
        while (right < made && found[right] >= 0)
            ranks[done++] = guesses[found[right++]];
        if (made > 0 && right == made) {
            most = 2 * most < MOST_GUESSES ? 2 * most : MOST_GUESSES;
        } else {
            search(context, done, 1, NULL, &ranks[done]);
            done++;
            most = 1;
        }
    }
}
