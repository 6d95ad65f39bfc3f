"""Everything that stands in for a GPU. docs/emulator.md says what each part proves, and what it cannot.

The main parts are:

    launches      catches a backend's launches, on CPU or meta tensors
    compilers     turns a caught launch into the PTX and machine code that a GPU would be given
    execution     runs that PTX on the CPU, with the executor in `ptx`
    cubin         reads registers, spills and waits from the machine code
    stub_driver   a CUDA driver that runs nothing, so that `device="cuda"` code gets as far as its launches
"""
