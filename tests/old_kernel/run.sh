#!/usr/bin/env bash
# Boot Debian 12 on its own 6.1 kernel under QEMU, with no network device, and run the conformance suite there.
# Needs root, debootstrap, e2fsprogs and QEMU. ARCH is amd64 or arm64; the other machine's also needs qemu-user-static.
# With IN=container the suite runs there as root in a crun container, under the seccomp profile that Podman uses.
# Arguments replace those that pytest gets by default. The Debian tree is kept in build/ for the next run.
set -euo pipefail
cd "$(dirname "$0")/../.."
ARCH=${ARCH:-$(dpkg --print-architecture)}
case $ARCH in
    amd64) machine=x86_64 package=qemu-system-x86 console=ttyS0 board=(-cpu Nehalem) ;;
    arm64) machine=aarch64 package=qemu-system-arm console=ttyAMA0 board=(-machine virt -cpu cortex-a72) ;;
    *) echo "ARCH must be amd64 or arm64" >&2; exit 1 ;;
esac
work=$PWD/build/old-kernel-$ARCH
root=$work/root

for tool in qemu-system-$machine debootstrap mke2fs; do
    command -v $tool >/dev/null || { echo "$tool is missing: install $package debootstrap e2fsprogs" >&2; exit 1; }
done
[[ $EUID == 0 ]] || { echo "building the Debian tree needs root" >&2; exit 1; }

libraries="aiodns cloudpickle dnspython msgspec numpy pexpect psutil pycurl pytest pytest-timeout pyzmq regex rich"
if [[ ! -e $work/libraries || $(<"$work/libraries") != "$libraries" ]]; then
    rm -rf --one-file-system "$root"
    mkdir -p "$root"
    packages=linux-image-$ARCH,python3-venv,bubblewrap,libseccomp2,busybox,crun,netavark,golang-github-containers-common
    # In a mount namespace, so that an interrupted build leaves no mount behind.
    unshare --mount debootstrap --variant=minbase --arch="$ARCH" --include="$packages" \
        bookworm "$root" >"$work/debootstrap.log"
    rm -f "$root"/var/cache/apt/archives/*.deb
    chroot "$root" python3 -m venv /opt/venv
    "$PYTHON" -m pip download --quiet --dest "$root/wheels" --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_$machine --platform manylinux2014_$machine $libraries
    chroot "$root" sh -c '/opt/venv/bin/pip --isolated install --quiet --no-index /wheels/*.whl && rm -r /wheels'
    echo "$libraries" >"$work/libraries"
fi

rm -rf "$root/project"
mkdir "$root/project"
cp -r pyproject.toml docs tests "$root/project"
"$PYTHON" -m pip wheel --quiet --no-deps --wheel-dir "$root/project" .
chroot "$root" sh -c '/opt/venv/bin/pip --isolated install --quiet --no-index --no-deps --force-reinstall /project/*.whl'
chroot "$root" chown -R nobody: /project
install -m 755 tests/old_kernel/init.sh "$root/run-tests"
# Emulation is slow, so by default the imitated hosts are left out. So are the constants, which need a compiler.
chosen='not abi and not no_userns and not docker'
# A container masks parts of /proc, and the kernel then lets no namespace inside mount a new one.
[[ ${IN:-} == container ]] && chosen+=' and not unshare and not bwrap and not auto_takes_namespaces'
(($#)) || set -- tests/kernel --ignore tests/kernel/test_constants.py -m 'not slow' -k "$chosen"
printf '%s\n' "$@" >"$root/project/arguments"

trap 'rm -f "$work/disk.img"' EXIT
mke2fs -q -F -t ext4 -d "$root" "$work/disk.img" 3G
timeout 2h nice qemu-system-$machine "${board[@]}" -smp 1 -m 2G -nic none -display none -serial stdio -no-reboot \
    -kernel "$root"/boot/vmlinuz-6.1.* -initrd "$root"/boot/initrd.img-6.1.* \
    -drive "file=$work/disk.img,format=raw,if=virtio,cache=unsafe" \
    -append "root=/dev/vda rw console=$console quiet panic=-1 mitigations=off init=/run-tests IN=${IN:-}" </dev/null |
    tee "$work/console.log"
grep -q '^pytest ended with 0' "$work/console.log" && ! grep -q '^Yama check FAILED' "$work/console.log"
