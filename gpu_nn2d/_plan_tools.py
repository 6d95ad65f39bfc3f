"""The integer arithmetic that both backends' launch plans use."""


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, block: int) -> int:
    return cdiv(size, block) * block


def power_of_two(size: int) -> int:
    """The smallest one that is at least `size`."""
    return 1 << (size - 1).bit_length()


def floor_power_of_two(size: int) -> int:
    """The largest one that is at most `size`, or 1."""
    return 1 << max(size, 1).bit_length() - 1
