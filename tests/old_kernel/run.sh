#!/usr/bin/env bash
# Boot Debian 12 on its own 6.1 kernel under QEMU, with no network device, and run the conformance suite there.
# Needs root, an x86-64 host, and the packages qemu-system-x86, debootstrap and e2fsprogs.
# Arguments replace those that pytest gets by default. The Debian tree is kept in build/ for the next run.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/old-kernel
root=$work/root

for tool in qemu-system-x86_64 debootstrap mke2fs; do
    command -v $tool >/dev/null || { echo "$tool is missing: install qemu-system-x86 debootstrap e2fsprogs" >&2; exit 1; }
done
[[ $EUID == 0 ]] || { echo "building the Debian tree needs root" >&2; exit 1; }

if [[ ! -e $work/ready ]]; then
    rm -rf --one-file-system "$root"
    mkdir -p "$root"
    # In a mount namespace, so that an interrupted build leaves no mount behind.
    unshare --mount debootstrap --variant=minbase \
        --include=linux-image-amd64,python3-venv,bubblewrap,libseccomp2,busybox bookworm "$root" >"$work/debootstrap.log"
    rm -f "$root"/var/cache/apt/archives/*.deb
    chroot "$root" python3 -m venv /opt/venv
    "$PYTHON" -m pip download --quiet --dest "$root/wheels" --python-version 3.11 --only-binary :all: \
        numpy pytest pytest-timeout
    chroot "$root" sh -c '/opt/venv/bin/pip --isolated install --quiet --no-index /wheels/*.whl && rm -r /wheels'
    touch "$work/ready"
fi

rm -rf "$root/project"
mkdir "$root/project"
cp -r pyproject.toml docs tests "$root/project"
"$PYTHON" -m pip wheel --quiet --no-deps --wheel-dir "$root/project" .
chroot "$root" sh -c '/opt/venv/bin/pip --isolated install --quiet --no-index --no-deps --force-reinstall /project/*.whl'
chroot "$root" chown -R nobody: /project
install -m 755 tests/old_kernel/init.sh "$root/run-tests"
# Emulation is slow, so by default the imitated hosts are left out. So are the constants, which need a compiler.
(($#)) || set -- tests/kernel --ignore tests/kernel/test_constants.py -k 'not abi and not no_userns and not docker'
printf '%s\n' "$@" >"$root/project/arguments"

trap 'rm -f "$work/disk.img"' EXIT
mke2fs -q -F -t ext4 -d "$root" "$work/disk.img" 3G
timeout 2h nice qemu-system-x86_64 -smp 1 -m 2G -cpu Nehalem -nic none -display none -serial stdio -no-reboot \
    -kernel "$root"/boot/vmlinuz-6.1.* -initrd "$root"/boot/initrd.img-6.1.* \
    -drive "file=$work/disk.img,format=raw,if=virtio,cache=unsafe" \
    -append "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off init=/run-tests" </dev/null |
    tee "$work/console.log"
grep -q '^pytest ended with 0' "$work/console.log"
