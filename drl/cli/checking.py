"""The command that tries out a machine."""

from drl.cli.shared import Device, fail


def check(device: Device = "auto") -> None:
    """Check that this machine trains correctly, and time it."""
    from drl.diagnostics import Bench, run_checks

    bench, failed = Bench(device or "auto"), 0
    print(f"Checking {bench}.", flush=True)
    for result in run_checks(bench):
        print(result, flush=True)
        failed += not result.passed
    if failed:
        fail(f"{failed} of the checks failed, so do not trust runs on {bench.device.type} here.", 1)
