"""Changes to a running job. Python and the dashboard both make them through `job.JobControl`."""
