"""Functions for `run_in_process` that use CPU time on one processor. Each ends by itself."""

import os
import threading
import time


def burn_cpu(seconds):
    start = time.thread_time()
    while time.thread_time() - start < seconds:
        pass


def run_in_threads(count, seconds):
    threads = [threading.Thread(target=burn_cpu, args=[seconds]) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def run_in_children(count, seconds):
    pids = []
    for _ in range(count):
        if not (pid := os.fork()):
            burn_cpu(seconds)
            os._exit(0)
        pids.append(pid)
    for pid in pids:
        os.waitpid(pid, 0)


def repeat_on_one_processor(repeat_count, function, *arguments):
    processors = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(processors)})
    try:
        for _ in range(repeat_count):
            function(*arguments)
    finally:
        os.sched_setaffinity(0, processors)
    return "finished"
