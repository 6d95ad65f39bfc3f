"""Checks the folder in which a compiler keeps its kernels. Both raise if they cannot write there."""

import os
import tempfile


def obstacle(compiler: str, folder: str, variable: str) -> str | None:
    """Return why no file can be made in `folder`, which the environment `variable` would move."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"{compiler} cannot write to its cache, {folder} ({error.strerror}); set {variable}"
    return None
