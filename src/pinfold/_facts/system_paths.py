"""The system's files that every program may read. Those that this host lacks are left out."""

READABLE = {
    "shared libraries": (
        "/lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64 /etc/ld.so.cache /etc/alternatives"
    ),
    "CA certificates": (
        "/etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/pki/tls/certs /etc/pki/tls/openssl.cnf "
        "/etc/pki/ca-trust /etc/crypto-policies /etc/ca-certificates /usr/share/ca-certificates "
        "/usr/share/crypto-policies /usr/local/share/ca-certificates /etc/gnutls/config"
    ),
    "time zones": "/usr/share/zoneinfo /etc/localtime /etc/timezone",
    "locales": "/usr/share/locale /usr/share/i18n /etc/locale.alias",
    "MIME types": (
        "/etc/mime.types /etc/httpd/mime.types /etc/httpd/conf/mime.types /etc/apache2/mime.types "
        "/usr/local/etc/mime.types /usr/share/mime"
    ),
    "fonts": "/usr/share/fonts /usr/local/share/fonts /usr/share/fontconfig /etc/fonts /var/cache/fontconfig",
    "name lookups": "/etc/hosts /etc/resolv.conf /etc/nsswitch.conf /etc/host.conf /etc/gai.conf /etc/services "
    "/etc/protocols",
    "the terminal": "/etc/terminfo /usr/share/terminfo /etc/inputrc",
    "the system's name": "/etc/os-release /etc/debian_version /etc/lsb-release /etc/redhat-release /etc/alpine-release",
    "CPU and memory facts": (
        "/proc/cpuinfo /proc/meminfo /proc/stat /proc/loadavg /proc/sys/vm/overcommit_memory /sys/devices/system/cpu "
        "/sys/devices/system/node /sys/kernel/mm/transparent_hugepage /sys/fs/cgroup/cpu.max /sys/fs/cgroup/memory.max "
        "/sys/fs/cgroup/cgroup.controllers /sys/fs/cgroup/cpuset.cpus.effective /sys/fs/cgroup/memory.high "
        "/sys/fs/cgroup/cpu/cpu.cfs_quota_us /sys/fs/cgroup/cpu/cpu.cfs_period_us"
    ),
    "the process's own facts": "/proc/self",
    "basic devices": "/dev/random /dev/urandom",
}
WRITABLE = {"basic devices": "/dev/null /dev/zero /dev/full", "the terminal": "/dev/tty"}

# Below a Python's prefix. Not the prefix itself: that may be /usr, ~/.local or, after `python -m venv .`, the project.
BELOW_PREFIX = ("lib", "lib64", "pyvenv.cfg", "ssl/cacert.pem", "ssl/cert.pem", "ssl/openssl.cnf")
# Below a prefix that holds nothing but one environment.
BELOW_OWN_PREFIX = ("include", "share")

PROGRAM_DIRECTORIES = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
PROGRAM_HELPERS = ("/usr/libexec", "/usr/lib")
PROGRAM_DATA = "/usr/share"
