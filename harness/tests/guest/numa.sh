# CPUs 0 and 1 are on node 0, and the isolated 2 and 3 on node 1. eth0 and eth1 are igb, on a hub.
run="hookbench run --hooks cls_bpf"

# Notes on which nodes the pool and the tallies lie, and where the threads are.
look_at_cold_run() {
	$run --cache cold --generator builtin --duration 100s >/dev/null &
	for _ in $(busybox seq 600); do
		[ "$(cat /proc/$!/task/*/comm | grep -c traffic)" = 2 ] && break
		sleep 0.1
	done
	sleep 0.5
	grep -h Shmem: /sys/devices/system/node/node*/meminfo >shmem
	grep -e bpf_map_area -e array_map /proc/vmallocinfo >maps
	for task in /proc/$!/task/*; do
		echo "$(cat "$task/comm")$(sed -n 's/Cpus_allowed_list:\t/ /p' "$task/status")"
	done >threads
	kill $!
	wait
}

settle
look_at_cold_run
step default $run --rounds 2 --generator builtin
step chosen $run --rounds 2 --generator builtin --cpus 2

# Each of eth0's transmit queues interrupts another CPU, and CPU 0 is busy with something else.
ip link set eth0 up
ip link set eth1 up
settle
for cpu in 0 1 2 3; do
	irq=$(sed -n "s/^ *\([0-9]*\):.*eth0-tx-$cpu\$/\1/p" /proc/interrupts)
	echo $(((cpu + 2) % 4)) >"/proc/irq/$irq/smp_affinity_list"
done
busybox taskset 1 busybox timeout 200 busybox dd if=/dev/zero of=/dev/null bs=1M &
step profile hookbench tx --dev eth0 --loop eth1 --modes xsk-copy,udp --rounds 2 --profile -o profile.json
grep eth0-tx /proc/interrupts >interrupts
