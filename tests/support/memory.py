import gc
import itertools

from torch.profiler import ProfilerActivity, profile


def peak_bytes(work):
    """By the allocator's own count."""
    gc.collect()  # Or freeing earlier tensors would count against this work.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda each: each.start_ns())))
