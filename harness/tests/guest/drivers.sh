# eth0 and eth1 are igb, eth2 and eth3 e1000e, and eth4 and eth5 vmxnet3.
for port in 0 1 2 3 4 5; do
	ip address add "10.0.$port.1/24" dev "eth$port"
	ip address add "fd00:$port::1/64" dev "eth$port"
	ip link set "eth$port" up
	ip route add "10.9.$port.0/24" via "10.0.$port.2"
done
settle
run="hookbench run --rounds 2 --traffic udp-stream"

step igb $run --dev eth0 --loop eth1 --hooks none,xdpgeneric,xdpdrv -o igb.json
step zero-copy hookbench tx --dev eth0 --loop eth1 --modes xsk-zerocopy,xsk-copy --count 600 -o zero-copy.json
step e1000e $run --dev eth2 --loop eth3 --hooks xdpgeneric,cls_bpf --mtu 1400 -o e1000e.json
step vmxnet3 $run --dev eth4 --loop eth5 --hooks none,xdpgeneric,cls_bpf -o vmxnet3.json

# LRO is off only while the program is attached, so the run is held still between the look and the kill.
killed() {
	hookbench run --dev eth4 --loop eth5 --hooks xdpgeneric --mtu 1400 --rounds 1000 &
	tries=0
	while [ $((tries += 1)) -lt 500 ]; do
		sleep 0.05
		# A stop makes the verifier start again, so none comes before the program has loaded.
		ip link show eth4 | grep -q xdpgeneric || continue
		kill -STOP $!
		ip link show eth4 | grep -q xdpgeneric && ethtool -k eth4 | grep -q 'large-receive-offload: off' && break
		kill -CONT $!
	done
	kill -9 $!
	wait
	hookbench doctor --repair
}
step killed killed

# Prints the ways of merging that are on with an export that needs them off.
merging() {
	hookbench attach tx.o --dev "$@" || return
	echo "still on: $(ethtool -k "$1" | grep -c -e '^generic-receive.* on' -e '^large-receive.* on' -e '^rx-gro-hw.* on')."
	hookbench detach tx.o --dev "$1"
}
hookbench export tx -o tx.o >/dev/null
step attach-lro merging eth4
ip route add default via 10.0.4.2
settle
step attach-lifeline merging eth4
step offloads-lifeline $run --dev eth4 --loop eth5 --hooks cls_bpf --offloads wire
step checksum-lifeline hookbench tx --dev eth4 --loop eth5 --modes udp --checksum software
step attach-forced merging eth4 --force
ip route del default

# Whether a ping gets through VLAN 100, under the original and then under its export.
pings() {
	ip link set "$1" xdpgeneric object differences.o program drop_vlan_100
	ip netns exec far ping -c 1 -W 2 "$2" >/dev/null && echo passed || echo dropped
	ip link set "$1" xdpgeneric off
	hookbench attach vlan.o --dev "$1" >/dev/null
	ip netns exec far ping -c 1 -W 2 "$2" >/dev/null && echo passed || echo dropped
	hookbench detach vlan.o --dev "$1" >/dev/null
}
# vlan_between NEAR FAR NETWORK
vlan_between() {
	ip link set "$2" netns far up
	ip link add link "$1" name "$1.100" up type vlan id 100
	ip -n far link add link "$2" name "$2.100" up type vlan id 100
	ip address add "$3.1/24" dev "$1.100"
	ip -n far address add "$3.2/24" dev "$2.100"
}
hookbench export differences.o:drop_vlan_100 -o vlan.o >/dev/null
ip netns add far
ip link add near up type veth peer name peer
vlan_between eth2 eth3 10.5.0
vlan_between near peer 10.6.0
settle
# The kernel has ESP offload, so even this filter needs GRO off.
step esp sh -c 'hookbench attach vlan.o --dev eth2 && hookbench detach vlan.o --dev eth2'
step nic-strips pings eth2 10.5.0.1
step peer-keeps-tag-aside pings near 10.6.0.1
ethtool -K eth2 rxvlan off
ip netns exec far ethtool -K peer txvlan off
settle
step nic-strips-nothing pings eth2 10.5.0.1
step peer-inserts-tag pings near 10.6.0.1

ip route add default via 10.0.0.2
settle
step lifeline $run --dev eth0 --loop eth1 --hooks xdpdrv
