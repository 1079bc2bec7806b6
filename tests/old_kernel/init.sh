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
uname -srv

cd /project
mapfile -t arguments <arguments
environment=(env -i CI=true TEST_SLOWDOWN=10 HOME=/project PATH=/usr/bin LANG=C.UTF-8)
pytest=(/opt/venv/bin/python -m pytest --verbose --color=no --tb=short --timeout=600 "${arguments[@]}")
nobody=(setpriv --reuid nobody --regid nogroup --clear-groups "${environment[@]}")

# `under_yama SCOPE PROVIDER TEXT`: a run that makes a supervised call must print TEXT.
under_yama() {
    echo "$1" >/proc/sys/kernel/yama/ptrace_scope
    local code='import os; os.mkdir(os.environ["TMPDIR"] + "/made"); print("worked")' said
    said=$("${nobody[@]}" /opt/venv/bin/pinfold run --os-sandbox="$2" -c "$code" 2>&1 </dev/null)
    echo "Yama scope $1, $2: $said"
    [[ $said == *"$3"* ]] || echo "Yama check FAILED"
}
under_yama 2 auto worked
under_yama 2 landlock ptrace_scope=2
under_yama 1 landlock worked

if [[ ${IN:-} == container ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir -p /bundle/rootfs
    mount --bind / /bundle/rootfs
    # The shell stays, since process 1 of a container must reap. Without CI, tests that need namespaces are skipped.
    export PATH=/usr/bin:/usr/sbin
    python3 tests/old_kernel/container.py /bundle "${environment[@]}" CI=false \
        bash -c '/opt/venv/bin/pinfold doctor && "$@"; exit $?' - "${pytest[@]}"
    crun run --bundle /bundle tests </dev/null 2>&1 | cat
    (exit "${PIPESTATUS[0]}")
else
    "${nobody[@]}" "${pytest[@]}" </dev/null
fi
echo "pytest ended with $?"
under_yama 3 auto ptrace_scope=3 # Last, since this scope cannot be left.
busybox poweroff -f
