"""The job that the `doctor` command submits, to test a machine or cluster before real runs."""
