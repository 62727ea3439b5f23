"""Holds a kazoo Lock on /locks/x for as long as the file that is its argument exists."""

import os
import sys
import time

from kazoo.client import KazooClient

client = KazooClient(os.environ["LOCKSTEP_ZK"])
client.start()
lock = client.Lock("/locks/x", "a Python job", extra_lock_patterns=["-lock-"])
if not lock.acquire(blocking=False):
    print("taken", flush=True)
    lock.acquire()
print("held", flush=True)
while os.path.exists(sys.argv[1]):
    time.sleep(0.01)
lock.release()
client.stop()
