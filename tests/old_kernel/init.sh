#!/bin/bash
# The first process of the virtual machine. The tests run unprivileged or in a container, under Yama as Ubuntu sets it.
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
environment=(env -i CI=true TEST_SLOWDOWN=10 HOME=/project PATH=/usr/bin LANG=C.UTF-8)
pytest=(/opt/venv/bin/python -m pytest --verbose --color=no --tb=short --timeout=600 "${arguments[@]}")
if [[ ${IN:-} == container ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir -p /bundle/rootfs
    mount --bind / /bundle/rootfs
    # The shell stays, since process 1 of a container must reap.
    export PATH=/usr/bin:/usr/sbin
    python3 tests/old_kernel/container.py /bundle "${environment[@]}" \
        bash -c '/opt/venv/bin/pinfold doctor && "$@"; exit $?' - "${pytest[@]}"
    crun run --bundle /bundle tests </dev/null 2>&1 | cat
    (exit "${PIPESTATUS[0]}")
else
    setpriv --reuid nobody --regid nogroup --clear-groups "${environment[@]}" "${pytest[@]}" </dev/null
fi
echo "pytest ended with $?"
busybox poweroff -f
