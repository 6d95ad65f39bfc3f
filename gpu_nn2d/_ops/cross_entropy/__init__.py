"""Cross-entropy."""


def cross_entropy(*arguments, **keywords):
    raise NotImplementedError
