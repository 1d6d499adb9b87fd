"""The order in which frames are judged: live frames before any backlog, and cameras in turn."""

import bisect
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from plumeforge.pipelines.monitoring.frames import CameraFrame

# Confirmation needs a camera's frames in order, so a new frame waits for those before it if they are few, or cheap.
MAX_IN_ORDER_FRAME_COUNT = 32
CATCH_UP_S = 2.0
MIN_CATCH_UP_FRAME_COUNT = 4
# Frames go in order until this many have been timed.
MIN_TIMED_FRAME_COUNT = 3
TIMED_FRAME_COUNT = 15
# After this wait a camera's newest frame goes first, whatever precedes it.
MAX_LIVE_WAIT_S = 15.0

OVERLOAD_WINDOW_S = 120.0
MIN_OVERLOAD_SKIP_COUNT = 5
MIN_OVERLOAD_DURATION_S = 3.0

_get_time = attrgetter("time_s")


@dataclass
class _CameraQueue:
    live: list[CameraFrame] = field(default_factory=list)
    backlog: list[CameraFrame] = field(default_factory=list)
    """Both lists are in time order."""
    newest_judged_s: float = -math.inf


class FrameScheduler:
    """Queues between the sources' threads and the one thread that judges frames.

    A file that is passed over joins the backlog and is judged later. A frame that exists only in memory is replaced
    by its camera's next one, so memory stays flat under overload.
    """

    def __init__(self) -> None:
        self.skipped_count = 0
        self._condition = threading.Condition()
        self._queues: dict[str, _CameraQueue] = {}
        # Dictionaries as ordered sets: the cameras that have such frames, next in turn first.
        self._live_turns: dict[str, None] = {}
        self._backlog_turns: dict[str, None] = {}
        self._skip_times_s: deque[float] = deque()
        self._frame_costs_s: deque[float] = deque(maxlen=TIMED_FRAME_COUNT)
        self._taken_at_s: float | None = None

    def submit_live(self, frame: CameraFrame) -> None:
        """Queue a frame that has just arrived. A file that is older than a judged frame joins the backlog."""
        with self._condition:
            queue = self._queues.setdefault(frame.camera, _CameraQueue())
            if not frame.is_file:
                if queue.live:
                    self._record_skip()
                queue.live = [frame]
            elif frame.time_s < queue.newest_judged_s:
                bisect.insort(queue.backlog, frame, key=_get_time)
            else:
                bisect.insort(queue.live, frame, key=_get_time)
            self._update_turns(frame.camera)

    def submit_backlog(self, frames: Sequence[CameraFrame]) -> None:
        """Queue frames that were there before, to be judged in time order whenever no live frame waits."""
        with self._condition:
            for frame in frames:
                self._queues.setdefault(frame.camera, _CameraQueue()).backlog.append(frame)
            for camera in dict.fromkeys(frame.camera for frame in frames):
                self._queues[camera].backlog.sort(key=_get_time)
                self._update_turns(camera)

    def take_frame(self, timeout_s: float) -> CameraFrame | None:
        """Return the next frame to judge, or None after `timeout_s`. Call `finish_frame` after judging it."""
        with self._condition:
            if not self._condition.wait_for(lambda: self._live_turns or self._backlog_turns, timeout_s):
                return None
            turns = self._live_turns or self._backlog_turns
            camera = next(iter(turns))
            del turns[camera]
            queue = self._queues[camera]
            frame = self._pop_live_frame(queue) if queue.live else queue.backlog.pop(0)
            self._update_turns(camera)
            self._taken_at_s = time.monotonic()
            return frame

    def finish_frame(self, frame: CameraFrame, *, is_judged: bool) -> None:
        """Record the outcome of a taken frame. One that was not judged makes no other frame late."""
        with self._condition:
            if is_judged and self._taken_at_s is not None:
                queue = self._queues[frame.camera]
                queue.newest_judged_s = max(queue.newest_judged_s, frame.time_s)
                self._frame_costs_s.append(time.monotonic() - self._taken_at_s)
            self._taken_at_s = None
            self._condition.notify_all()

    def wait_for_backlog(self, camera: str, timeout_s: float) -> bool:
        """Return True once `camera` has no backlog, or False after `timeout_s`."""
        with self._condition:
            return self._condition.wait_for(lambda: camera not in self._backlog_turns, timeout_s)

    def discard_frames(self, source_name: str) -> None:
        """Drop the queued frames of a source that has been stopped."""
        with self._condition:
            for camera, queue in self._queues.items():
                queue.live = [frame for frame in queue.live if frame.source.name != source_name]
                queue.backlog = [frame for frame in queue.backlog if frame.source.name != source_name]
                self._update_turns(camera)

    def count_frames(self) -> tuple[int, int]:
        """Return the numbers of waiting live frames and of backlog frames."""
        with self._condition:
            queues = self._queues.values()
            return sum(len(queue.live) for queue in queues), sum(len(queue.backlog) for queue in queues)

    def is_idle(self) -> bool:
        with self._condition:
            return self._taken_at_s is None and not self._live_turns and not self._backlog_turns

    def get_busy_duration(self) -> float:
        """Return the seconds for which the current frame has been with the model, or 0."""
        taken_at_s = self._taken_at_s
        return 0.0 if taken_at_s is None else time.monotonic() - taken_at_s

    def count_recent_skips(self) -> int:
        """Return how often a frame was passed over in the last OVERLOAD_WINDOW_S, or 0 if that was only a burst."""
        with self._condition:
            self._expire_skips()
            skips = self._skip_times_s
            is_sustained = len(skips) >= MIN_OVERLOAD_SKIP_COUNT and skips[-1] - skips[0] >= MIN_OVERLOAD_DURATION_S
            return len(skips) if is_sustained else 0

    def _pop_live_frame(self, queue: _CameraQueue) -> CameraFrame:
        """Return the next frame of a camera that has a live one. It may be a backlog frame that leads up to that."""
        first_unpassed = bisect.bisect_left(queue.backlog, queue.newest_judged_s, key=_get_time)
        waiting_count = len(queue.backlog) - first_unpassed + len(queue.live)
        oldest_arrival_s = next((frame.queued_at_s for frame in queue.live if frame.is_new), math.inf)
        if time.monotonic() - oldest_arrival_s > MAX_LIVE_WAIT_S:
            self._keep_newest_live(queue, 1)
        elif waiting_count > MAX_IN_ORDER_FRAME_COUNT and waiting_count > self._count_affordable_frames():
            self._keep_newest_live(queue, int(self._count_affordable_frames()))
        elif first_unpassed < len(queue.backlog) and queue.backlog[first_unpassed].time_s <= queue.live[0].time_s:
            return queue.backlog.pop(first_unpassed)
        return queue.live.pop(0)

    def _count_affordable_frames(self) -> float:
        """Return how many frames of one camera take CATCH_UP_S, while the other live cameras have their turns."""
        if len(self._frame_costs_s) < MIN_TIMED_FRAME_COUNT:
            return math.inf
        round_cost_s = statistics.median(self._frame_costs_s) * (len(self._live_turns) + 1)
        return max(CATCH_UP_S / round_cost_s, MIN_CATCH_UP_FRAME_COUNT)

    def _keep_newest_live(self, queue: _CameraQueue, frame_count: int) -> None:
        """Make the camera's newest `frame_count` frames its live ones, and all others its backlog."""
        if len(queue.live) > frame_count:
            self._record_skip()
        for frame in queue.live:
            bisect.insort(queue.backlog, frame, key=_get_time)
        queue.live = queue.backlog[-frame_count:]
        del queue.backlog[-frame_count:]

    def _update_turns(self, camera: str) -> None:
        queue = self._queues[camera]
        for turns, frames in ((self._live_turns, queue.live), (self._backlog_turns, queue.backlog)):
            if frames:
                turns.setdefault(camera)
            else:
                turns.pop(camera, None)
        self._condition.notify_all()

    def _record_skip(self) -> None:
        self.skipped_count += 1
        self._skip_times_s.append(time.monotonic())

    def _expire_skips(self) -> None:
        while self._skip_times_s and time.monotonic() - self._skip_times_s[0] > OVERLOAD_WINDOW_S:
            self._skip_times_s.popleft()
