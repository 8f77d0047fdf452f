"""Runs a module's cocotb tests under cocotb 1.9 or 2."""

import cocotb

IS_COCOTB_1 = cocotb.__version__.startswith("1.")
if IS_COCOTB_1:
    from cocotb.runner import get_results, get_runner
else:
    from cocotb_tools.runner import get_results, get_runner


def simulate(module, top, sources, folder, simulator="icarus", build_args=()):
    runner = get_runner(simulator)
    runner.build(sources=sources, hdl_toplevel=top, build_dir=folder, build_args=list(build_args))
    tests, failed = get_results(runner.test(hdl_toplevel=top, test_module=module, build_dir=folder))
    assert tests > 0 and failed == 0
    return runner
