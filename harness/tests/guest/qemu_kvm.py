#!/usr/bin/python3
"""Stands in for QEMU with KVM: it has the vCPUs' threads, and the emulator boots the guest.

It leaves its arguments and each thread's CPUs in `stand-in.json`. $REAL_QEMU is the emulator.
"""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

arguments = sys.argv[1:]
is_done = threading.Event()


def vcpu(number):
    if "debug-threads=on" in arguments[arguments.index("-name") + 1]:
        Path("/proc/thread-self/comm").write_text(f"CPU {number}/KVM")
    is_done.wait(300)


count = int(arguments[arguments.index("-smp") + 1].split(",")[0])
threads = [threading.Thread(target=vcpu, args=[number]) for number in range(count)]
for thread in threads:
    thread.start()

emulated = [word.replace("host,", "max,") for word in arguments]
emulated[emulated.index("kvm")] = "tcg,thread=single"
# A guest under KVM skips this check by itself. An emulator that is kept waiting would fail it.
emulated[emulated.index("-append") + 1] += " no_timer_check"
status = subprocess.run([os.environ["REAL_QEMU"], *emulated], check=False, timeout=280).returncode

seen = {
    "arguments": " ".join(arguments),
    "vcpus": [sorted(os.sched_getaffinity(thread.native_id)) for thread in threads],
    "main": sorted(os.sched_getaffinity(0)),
}
Path("stand-in.json").write_text(json.dumps(seen))
is_done.set()
sys.exit(status)
