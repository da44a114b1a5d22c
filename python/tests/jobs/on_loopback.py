"""Brings loopback up in a new network namespace, and becomes the command."""

import fcntl
import os
import socket
import struct
import sys

SET_FLAGS, UP = 0x8914, 1

with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
os.execv(sys.argv[1], sys.argv[1:])
