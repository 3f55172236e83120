#!/guest/busybox sh
# The guest's first process. It lays a layer of memory over the host's read-only files, so that
# everything can be written to and nothing written reaches the host.
set -e
/guest/busybox mkdir -p /bin /proc /host /layers /new
/guest/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
for module in /modules/*.ko; do
	insmod "$module"
done
mount -t virtiofs -o ro host /host
mount -t tmpfs -o mode=755,size=75% layers /layers

# overlay HOST_FOLDER GUEST_FOLDER
overlay() {
	layer=$(mktemp -d -p /layers)
	mkdir -p "$layer/lower" "$layer/upper" "$layer/work" "/new$2"
	# Mount options could not carry a comma or a colon in the folder's name.
	mount -o bind "/host$1" "$layer/lower"
	mount -t overlay -o "lowerdir=$layer/lower,upperdir=$layer/upper,workdir=$layer/work" \
		overlay "/new$2"
}

# link TARGET GUEST_PATH
link() {
	mkdir -p "/new${2%/*}"
	rm -rf "/new$2"
	ln -s "$1" "/new$2"
}

# copy HOST_FILE GUEST_FILE
copy() {
	cp "/host$1" "/new$2"
}

. /guest/layout.sh

mkdir -p /new/proc /new/sys /new/dev /new/run
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mount -t tmpfs -o mode=755 run /new/run
mkdir -m 1777 /new/run/tmp /new/dev/shm /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t devpts devpts /new/dev/pts
mount -t tracefs tracefs /new/sys/kernel/tracing
mount -t debugfs debugfs /new/sys/kernel/debug
mount -t securityfs securityfs /new/sys/kernel/security
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t bpf bpf /new/sys/fs/bpf
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
ip link set lo up
hostname guest

cp -r /guest /new/run/guest
# Not chroot, inside which no user namespace can be made.
exec switch_root /new /run/guest/busybox sh /run/guest/supervise.sh
