"""Group norm."""


def group_norm_forward(*arguments, **keywords):
    raise NotImplementedError


def group_norm_backward(*arguments, **keywords):
    raise NotImplementedError
