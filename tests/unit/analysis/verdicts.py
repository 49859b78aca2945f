"""Small stuck jobs, and what the rules say of a job."""

from .jobs import Job, recv


def verdicts(job, **when):
    return [(each.kind, each.culprits, each.certain) for each in job.hangs(**when)]


def explained(job, kind, culprits, certain=True, **when):
    """The job's one finding, which must be this."""
    [finding] = job.hangs(**when)
    assert (finding.kind, finding.culprits, finding.certain) == (kind, culprits, certain), finding
    return finding


def both_in(call, **info):
    """Two ranks, each blocked in `call(the other)`."""
    job = Job(2, **info)
    for rank in (0, 1):
        job[rank].blocks_in(call(1 - rank))
    return job


def waiting_for_rank_1(call=None, **info):
    job = Job(2, **info)
    job[0].blocks_in(call or recv(1))
    return job
