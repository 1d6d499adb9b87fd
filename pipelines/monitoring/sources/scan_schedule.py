"""When a directory source scans its tree: often where file events fail, and within a CPU budget in a large tree."""

import time

# The interval of scans while file events report every frame.
VERIFY_INTERVAL_S = 60.0
FULL_SCAN_INTERVAL_S = 600.0
# After a scan has found a frame that no event reported, as on NFS, polling goes on for this long.
POLLING_PERIOD_S = 3600.0
# The intervals grow, so that scans take at most these fractions of a core.
MAX_POLL_CPU_FRACTION = 0.01
MAX_BACKGROUND_CPU_FRACTION = 0.002


class ScanSchedule:
    """All times are on the monotonic clock."""

    def __init__(self) -> None:
        now_s = time.monotonic()
        self._full_scan_due_s = now_s + FULL_SCAN_INTERVAL_S
        self._verify_due_s = now_s + VERIFY_INTERVAL_S
        self._poll_due_s = now_s
        self._polling_until_s = now_s

    def is_full_scan_due(self) -> bool:
        return time.monotonic() >= self._full_scan_due_s

    def is_scan_due(self, *, has_file_events: bool) -> bool:
        now_s = time.monotonic()
        is_polling = not has_file_events or now_s < self._polling_until_s
        return now_s >= (self._poll_due_s if is_polling else self._verify_due_s)

    def record_scan(self, cost_s: float, listing_cost_s: float, *, is_full: bool, has_unreported_files: bool) -> None:
        """Plan the next scans from this one's CPU time, of which `listing_cost_s` went to changed directories."""
        now_s = time.monotonic()
        if has_unreported_files:
            self._polling_until_s = now_s + POLLING_PERIOD_S
        if is_full:
            self._full_scan_due_s = now_s + max(FULL_SCAN_INTERVAL_S, cost_s / MAX_BACKGROUND_CPU_FRACTION)
        else:
            self._poll_due_s = now_s + (cost_s - listing_cost_s) / MAX_POLL_CPU_FRACTION
            self._verify_due_s = now_s + max(VERIFY_INTERVAL_S, cost_s / MAX_BACKGROUND_CPU_FRACTION)
