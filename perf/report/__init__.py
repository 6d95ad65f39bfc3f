"""`python -m perf report`: Markdown and plots, made from the stored results alone.

    stored         reads the results
    page           puts the main page together, from the parts below
    overview       its opening table: what was measured and how, and the main figures
    gpu_sections   a section for each GPU that has timings
    cpu_sections   the sections on what is known without a GPU: traffic, memory, host time and the audit
    targets        the verdict on each target
    plots, output  the pictures, and the files that the main page links to

Only `gpu_sections` has GPU times. Every other figure says whether it was counted, modelled or timed on a CPU.
"""
