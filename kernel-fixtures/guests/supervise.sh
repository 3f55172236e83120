# Run the command, joined to the runner by virtio ports. The runner ends the guest.
cd /run/guest
./busybox mkdir bin ports
./busybox --install -s /run/guest/bin
export PATH=/run/guest/bin

if [ -e interactive ]; then
	setsid cttyhack sh command.sh
	poweroff -f
fi

# Ports appear, and then get their names, a moment after their driver loads.
until [ -e ports/stdin -a -e ports/stdout -a -e ports/stderr -a -e ports/signals -a -e ports/helper ]
do
	for port in /sys/class/virtio-ports/*; do
		read -r name <"$port/name" && ln -sf "/dev/${port##*/}" "ports/$name"
	done 2>/dev/null
done

# A port can be opened only once, so the command gets pipes, which /dev/stdout can reopen.
mkfifo stdin stdout stderr
exec 3>ports/stdout 4>ports/stderr 5<>ports/signals
cat ports/stdin >stdin &
{ cat stdout; touch stdout.drained; } >&3 &
{ cat stderr; touch stderr.drained; } >&4 &
forward_signals() {
	while read -r signal; do
		until [ -s pid ]; do sleep 0.1; done
		kill "-$signal" "-$(cat pid)"
	done
}
forward_signals <&5 &
echo up >&5

(exec setsid sh -c 'echo $$ >pid; . ./command.sh' <stdin >stdout 2>stderr 3>&- 4>&- 5>&-)
status=$?
kill -KILL "-$(cat pid)" 2>/dev/null
# A daemon could hold the pipes open for ever.
for _ in $(seq 100); do
	[ -e stdout.drained -a -e stderr.drained ] && break
	sleep 0.05
done
for port in 3 4; do
	{ cat end-mark; printf '%03d' "$status"; } >&$port
done
exec sleep 1000000
