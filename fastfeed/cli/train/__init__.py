"""`fastfeed train`. command.py runs it: job.py prepares, plan.py fits it to the memory, and loop.py trains."""
