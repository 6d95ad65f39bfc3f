"""Points CuPy at the stub. Python imports this file at the start of every process that runs under it.

CuPy links its own copy of the CUDA runtime, which preloading cannot replace. Its modules reach that copy
through a table of Cython functions, which they read when they are imported, so the table is changed first.
"""

import ctypes
import importlib.util

if importlib.util.find_spec("cupy_backends"):
    from cupy_backends.cuda.api import runtime

    stub = ctypes.CDLL("libcuda.so.1")
    called_from_python = "getDevice", "runtimeGetVersion"
    for name in (*called_from_python, "getDeviceCount", "setDevice", "deviceGetAttribute", "_ensure_context"):
        function = getattr(stub, f"cupy_{name}")
        ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(runtime.__pyx_capi__[name]), function)
        if name in called_from_python:
            setattr(runtime, name, function)
