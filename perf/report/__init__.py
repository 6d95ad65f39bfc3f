"""`python -m perf report`: Markdown and plots, made from the stored results alone."""
