"""`python -m perf audit`: what each workload would launch on an H100, found with no GPU."""
