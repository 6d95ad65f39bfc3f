"""Puts the report's main page together. It opens with the overview, and links to the long tables."""

from pathlib import Path

from . import cpu_sections, gpu_sections, overview, stored, targets
from .output import Output


def write(folder: Path, output_folder: Path) -> Path:
    """Report on the results in `folder`, and return the path of the main page."""
    results = stored.read(folder)
    output = Output(output_folder)
    blocks = ["# Performance report", *overview.section(results)]
    for gpu, rows in results.rows_by_gpu.items():
        blocks += gpu_sections.section(gpu, rows, output)
    if results.steps:
        blocks += cpu_sections.step_traffic(results.steps)
    if results.audit:
        blocks += cpu_sections.traffic(results.audit, output)
    if results.memory:
        blocks += cpu_sections.memory(results.memory)
    if results.host.ratios:
        blocks += cpu_sections.host_time(results.host.ratios, output)
    if results.host.first_use:
        blocks += cpu_sections.first_use(results.host.first_use)
    blocks += cpu_sections.targets_without_gpu(results, output)
    if not results.rows_by_gpu:
        blocks += [
            "## Targets that need a GPU",
            "`python -m perf bench` on an H100 would decide these.",
            targets.gpu_table(targets.on_gpu([], [])),
        ]
    return output.main_page(blocks)
