#!/bin/bash
# The first process of the virtual machine. The tests run unprivileged, under Yama as Ubuntu sets it.
mkdir -p /dev/pts /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -sfn /proc/self/fd /dev/fd
ln -sfn /proc/self/fd/0 /dev/stdin
ln -sfn /proc/self/fd/1 /dev/stdout
ln -sfn /proc/self/fd/2 /dev/stderr
busybox ip link set lo up
echo "127.0.0.1 localhost" >/etc/hosts
echo 1 >/proc/sys/kernel/yama/ptrace_scope
uname -srv

cd /project
mapfile -t arguments <arguments
setpriv --reuid nobody --regid nogroup --clear-groups \
    env -i CI=true TEST_SLOWDOWN=10 HOME=/project PATH=/usr/bin LANG=C.UTF-8 \
    /opt/venv/bin/python -m pytest --verbose --color=no --tb=short --timeout=600 "${arguments[@]}" </dev/null
echo "pytest ended with $?"
busybox poweroff -f
