"""The rule by which both backends cut loops into programs."""

import itertools
import random

from gpu_nn2d._plan_tools import cdiv, iterations_per_program


def test_a_long_loop_becomes_one_wave():
    assert iterations_per_program(1000, 8, sm_count=132, resident=range(4, 9)) == 16


def test_a_few_programs_more_than_a_wave_are_cut_further():
    span = iterations_per_program(400, 540, sm_count=132, resident=range(4, 5))
    assert 540 * cdiv(400, span) > 4 * 528


def test_min_steps_holds_until_half_of_the_gpu_would_idle():
    generator = random.Random(0)
    for _ in range(2000):
        steps, groups = (int(2 ** generator.uniform(0, 12)) for _ in range(2))
        sm_count, min_iterations = generator.choice([40, 58, 108, 132]), generator.randint(1, 16)
        span = iterations_per_program(
            steps, groups, sm_count=sm_count, resident=range(4, 9), min_iterations=min_iterations
        )
        assert 1 <= span <= steps
        assert groups * cdiv(steps, span) >= min(sm_count / 2, groups * steps)
        if groups * (steps // min_iterations) >= sm_count:
            assert span >= min_iterations


def test_no_program_gets_more_than_the_limit():
    for iterations, loops in itertools.product((1, 16, 17, 1000, 10**6), (1, 96, 5000)):
        card = {"sm_count": 132, "resident": range(4, 9), "min_iterations": 20}
        assert 1 <= iterations_per_program(iterations, loops, **card, max_iterations=16) <= 16
