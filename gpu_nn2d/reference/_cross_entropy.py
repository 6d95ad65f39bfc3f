"""Cross-entropy."""


def cross_entropy(*arguments, **keywords):
    raise NotImplementedError


def cross_entropy_backward(*arguments, **keywords):
    raise NotImplementedError
