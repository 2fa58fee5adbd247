"""Devices that run kernels through the monitor: boards on a serial port, QEMU, and Linux computers over SSH."""
